// Two things that MLX's Python API lacks: reading a lazy graph, and adding a node that only stands for a kernel.

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <stdexcept>

#include "mlx/primitives.h"

namespace mx = mlx::core;
namespace nb = nanobind;

namespace {

using Arrays = std::vector<mx::array>;

nb::handle differentiate;  // (label, inputs, cotangents, outputs) -> a gradient for each input

// Never evaluated and never fused. mx.compile merges two that have the same label and inputs.
class StandIn : public mx::Primitive {
 public:
  explicit StandIn(std::string label) : Primitive(mx::default_stream(mx::Device::cpu)), label_(std::move(label)) {}

  const char* name() const override { return label_.c_str(); }

  bool is_equivalent(const mx::Primitive& other) const override { return label_ == other.name(); }

  void eval_cpu(const Arrays&, Arrays&) override {
    throw std::runtime_error(label_ + " has no values: the graph is only counted");
  }

  void eval_gpu(const Arrays& inputs, Arrays& outputs) override { eval_cpu(inputs, outputs); }

  Arrays vjp(const Arrays& inputs, const Arrays& cotangents, const std::vector<int>& wanted, const Arrays& outputs)
      override {
    nb::gil_scoped_acquire lock;
    auto all = nb::cast<Arrays>(differentiate(label_, inputs, cotangents, outputs));
    Arrays gradients;
    for (int index : wanted) gradients.push_back(all.at(index));
    return gradients;
  }

 private:
  std::string label_;
};

Arrays stand_in(const std::string& label, const Arrays& inputs, const Arrays& like) {
  std::vector<mx::Shape> shapes;
  std::vector<mx::Dtype> dtypes;
  for (const auto& array : like) {
    shapes.push_back(array.shape());
    dtypes.push_back(array.dtype());
  }
  return mx::array::make_arrays(shapes, dtypes, std::make_shared<StandIn>(label), inputs);
}

template <typename Numbers>
std::vector<int64_t> listed(const Numbers& numbers) {
  return {numbers.begin(), numbers.end()};
}

// What the shapes do not tell about a view. MLX does not export every primitive's type, so they are told by name.
std::vector<int64_t> arguments(const mx::Primitive& primitive) {
  const std::string name = primitive.name();
  if (name == "Transpose") return listed(static_cast<const mx::Transpose&>(primitive).state());
  if (name == "Slice") return listed(std::get<2>(static_cast<const mx::Slice&>(primitive).state()));
  if (name == "AsStrided") return listed(std::get<1>(static_cast<const mx::AsStrided&>(primitive).state()));
  return {};
}

nb::object producer(const mx::array& array) {
  if (!array.has_primitive()) return nb::none();
  const auto& primitive = array.primitive();
  return nb::make_tuple(primitive.name(), array.inputs(), array.outputs(), arguments(primitive));
}

}  // namespace

NB_MODULE(mlx_mlm_graph, module) {
  module.def("identity", [](const mx::array& array) { return array.id(); });
  module.def("producer", &producer);
  module.def("stand_in", &stand_in);
  module.def("differentiate_with", [](nb::object function) { differentiate = function.release(); });
}
