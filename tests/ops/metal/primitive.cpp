// An MLX primitive that has a Python function compute its outputs, when they are evaluated.
#include <nanobind/nanobind.h>
#include <nanobind/stl/vector.h>

#include <cstring>

#include "mlx/allocator.h"
#include "mlx/primitives.h"
#include "mlx/utils.h"

namespace mx = mlx::core;
namespace nb = nanobind;

namespace {
class Emulated : public mx::Primitive {
 public:
  // The function is never released: a compiled graph may hold this primitive until after Python has ended.
  explicit Emulated(nb::handle function)
      : mx::Primitive(mx::default_stream(mx::Device::cpu)), function_(function.inc_ref()) {}

  // The work is done here and not in the stream's queue, so that an exception reaches the caller of mx.eval.
  void eval_cpu(const std::vector<mx::array>& inputs, std::vector<mx::array>& outputs) override {
    mx::synchronize(stream());
    const nb::gil_scoped_acquire lock;
    nb::list given;
    for (const mx::array& input : inputs) {
      if (input.size() > 1 && !input.flags().row_contiguous) throw std::logic_error("an input is not contiguous");
      given.append(nb::bytes(input.size() ? input.data<char>() : "", input.nbytes()));
    }
    const auto results = nb::cast<nb::bytes>(function_(given));
    size_t offset = 0;
    for (mx::array& output : outputs) {
      if (offset + output.nbytes() > results.size()) throw std::logic_error("the results are cut short");
      output.set_data(mx::allocator::malloc(output.nbytes()));
      if (output.size()) std::memcpy(output.data<char>(), results.c_str() + offset, output.nbytes());
      offset += output.nbytes();
    }
  }

  void eval_gpu(const std::vector<mx::array>&, std::vector<mx::array>&) override {
    throw std::runtime_error("The emulator runs only on the CPU.");
  }

  const char* name() const override { return "Emulated"; }

 private:
  nb::handle function_;
};

std::vector<mx::array> defer(nb::handle function, const std::vector<mx::array>& inputs,
                             const std::vector<mx::array>& models) {
  std::vector<mx::Shape> shapes;
  std::vector<mx::Dtype> dtypes;
  for (const mx::array& model : models) {
    shapes.push_back(model.shape());
    dtypes.push_back(model.dtype());
  }
  return mx::array::make_arrays(std::move(shapes), dtypes, std::make_shared<Emulated>(function), inputs);
}
}  // namespace

NB_MODULE(emulator_primitive, module) { module.def("defer", &defer); }
