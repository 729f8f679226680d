// One MLX primitive that runs any of the kernels, and the Python module that adds it to a graph.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <atomic>
#include <map>
#include <mutex>
#include <unordered_set>

#include "arena.h"
#include "kernel.h"
#include "mlx/allocator.h"
#include "mlx/primitives.h"
#include "mlx/transforms.h"
#include "mlx/utils.h"
#include "recording.h"

namespace mx = mlx::core;

extern "C" int scipy_openblas_get_num_threads();
extern "C" void scipy_openblas_set_num_threads(int);

namespace {

std::map<std::string, Kernel>& kernels() {
  static std::map<std::string, Kernel> table;
  return table;
}

Tensor tensor(const mx::array& array, const void* data) {
  const Size columns = array.ndim() ? array.shape(-1) : 1;
  return {const_cast<void*>(data), columns ? Size(array.size()) / columns : 0, columns};
}

std::vector<uint32_t> contiguous_copy(const mx::array& array) {
  std::vector<uint32_t> copy(array.size());
  const Tensor to = tensor(array, copy.data());
  const Size last = array.strides().back();
  parallel_ranges(to.rows, to.columns, [&](Size begin, Size end) {
    for (Size row = begin; row < end; row++) {
      const uint32_t* from = array.data<uint32_t>();
      for (Size axis = Size(array.ndim()) - 2, rest = row; axis >= 0; rest /= array.shape(axis--))
        from += rest % array.shape(axis) * array.strides()[axis];
      for (Size i = 0; i < to.columns; i++) to.row<uint32_t>(row)[i] = from[i * last];
    }
  });
  return copy;
}

// Weights that last have an arena of their own, so that a pass always works in the same few pages.
Arena& arena(bool lasting = false) {
  static Arena* both = new Arena[2];  // Never destroyed: arrays may outlive this library's statics.
  return both[lasting];
}

// An MLX buffer is a size_t that holds its size, then the data. Checked when the module starts.
bool buffers_are_as_expected() {
  size_t header[2] = {12345, 0};
  mx::allocator::Buffer buffer(header);
  return buffer.raw_ptr() == header + 1 && mx::allocator::allocator().size(buffer) == 12345;
}

// The pages of a `lasting` array go back to the system when it is freed, since no step is about to need them.
void allocate(mx::array& array, bool lasting = false) {
  constexpr size_t line = 64, smallest = 1 << 16;
  static const bool usable = buffers_are_as_expected();
  const size_t size = (array.nbytes() + line + Arena::GRAIN - 1) & -Arena::GRAIN;
  char* block = usable && size >= smallest ? arena(lasting).take(size) : nullptr;
  if (!block) return array.set_data(mx::allocator::malloc(array.nbytes()));
  auto* header = reinterpret_cast<size_t*>(block + line) - 1;  // The data start on a cache line.
  *header = array.nbytes();
  // MLX does not own this memory, so its own ops never work in place in it. See take_over_sums.
  const auto give_back = [block, size, lasting](mx::allocator::Buffer) {
    if (lasting) Arena::clear(block, size);
    arena(lasting).give(block, size);
  };
  array.set_data(mx::allocator::Data(mx::allocator::Buffer(header), give_back));
}

// Whether only this op can still read its input. is_donatable is never true for the arena's memory, or for an op with
// several outputs. So the op trades the input for a view of it, and then sees whether the view alone holds the data.
bool can_overwrite(size_t index, std::vector<mx::array>& outputs) {
  const mx::array& input = outputs[0].inputs()[index];
  const char* data = input.data<char>();
  const bool writable = input.data_shared_ptr()->is_owned() || arena().holds(data) || arena(true).holds(data);
  if (!writable || !input.flags().row_contiguous || outputs[0].is_tracer()) return false;
  mx::array view(input.shape(), input.dtype(), nullptr, {});
  view.copy_shared_buffer(input);
  view.set_status(mx::array::available);
  for (mx::array& output : outputs) output.inputs()[index] = view;
  return view.data_shared_ptr().use_count() == 1;
}

// The kernels divide the work themselves, so each product inside one must stay on its thread.
struct SerialBlas {
  const int before = scipy_openblas_get_num_threads();
  SerialBlas() { scipy_openblas_set_num_threads(1); }
  ~SerialBlas() { scipy_openblas_set_num_threads(before); }
};

std::mutex one_at_a_time;  // The threads take one job at a time.

class Native : public mx::Primitive {
 public:
  Native(const std::string& name, std::vector<bool> present, std::vector<double> numbers, size_t overwrite,
         bool bfloat16)
      : mx::Primitive(mx::default_stream(mx::Device::cpu)),
        name_(name),
        kernel_(kernels().at(name)),
        present_(std::move(present)),
        numbers_(std::move(numbers)),
        overwrite_(overwrite),
        bfloat16_(bfloat16) {}

  // MLX would queue the work and go on allocating the outputs of dozens of later ops. Waiting for the queue and
  // working here keeps only live arrays in memory, and lets each buffer be used again while it is still in cache.
  void eval_cpu(const std::vector<mx::array>& inputs, std::vector<mx::array>& outputs) override {
    mx::synchronize(stream());
    compute(inputs, outputs);
  }

  void compute(const std::vector<mx::array>& inputs, std::vector<mx::array>& outputs) const {
    const std::lock_guard lock(one_at_a_time);
    const SerialBlas serial;

    Call call{{}, {}, numbers_};
    std::vector<std::vector<uint32_t>> copies;
    auto input = inputs.begin();
    for (const bool present : present_) {
      if (!present) {
        call.in.emplace_back();
        continue;
      }
      const mx::array& array = *input++;
      const bool ready = array.flags().row_contiguous || array.size() <= 1;
      call.in.push_back(tensor(array, ready ? array.data<void>() : copies.emplace_back(contiguous_copy(array)).data()));
    }
    for (size_t i = 0; i < outputs.size(); i++) {
      if (i < overwrite_ && inputs[i].shape() == outputs[i].shape() && can_overwrite(i, outputs))
        outputs[i].copy_shared_buffer(inputs[i]);
      else
        allocate(outputs[i]);
      call.out.push_back(tensor(outputs[i], outputs[i].data<void>()));
    }
    products_in_bfloat16 = bfloat16_;
    kernel_(call);
  }

  void eval_gpu(const std::vector<mx::array>&, std::vector<mx::array>&) override {
    throw std::runtime_error(name_ + " runs only on the CPU.");
  }

  const char* name() const override { return name_.c_str(); }

 private:
  std::string name_;
  Kernel kernel_;
  std::vector<bool> present_;
  std::vector<double> numbers_;
  size_t overwrite_;
  bool bfloat16_;
};

std::vector<mx::array> run(const std::string& name, const std::vector<std::optional<mx::array>>& inputs,
                           const std::vector<std::vector<int>>& shapes, std::vector<double> numbers, size_t overwrite,
                           bool bfloat16) {
  std::vector<mx::array> arrays;
  std::vector<bool> present;
  for (const auto& input : inputs) {
    present.push_back(input.has_value());
    if (input && input->itemsize() != 4) throw std::invalid_argument(name + " takes only 32-bit arrays.");
    if (input) arrays.push_back(*input);
  }
  std::vector<mx::Shape> sizes;
  for (const auto& shape : shapes) sizes.emplace_back(shape.begin(), shape.end());
  const bool rounded = bfloat16 && multiply_in_bfloat16;
  const auto primitive = std::make_shared<Native>(name, std::move(present), std::move(numbers), overwrite, rounded);
  return mx::array::make_arrays(std::move(sizes), std::vector(shapes.size(), mx::float32), primitive, arrays);
}

bool is_made_by(const mx::array& array, std::string_view primitive) {
  return array.status() == mx::array::unscheduled && array.has_primitive() && array.primitive().name() == primitive;
}

// Gives a sum, or a product with a scalar, to a kernel, if it has enough elements.
void take_over(mx::array& array, size_t enough) {
  const bool sum = is_made_by(array, "Add");
  if (!(sum || is_made_by(array, "Multiply")) || array.dtype() != mx::float32 || array.size() < enough) return;
  const auto become = [&](const char* kernel, std::vector<mx::array> inputs) {
    const std::vector present(inputs.size(), true);
    array.primitive_ptr() = std::make_shared<Native>(kernel, present, std::vector<double>{}, 1, false);
    array.inputs() = std::move(inputs);
  };
  mx::array x = array.inputs()[0], y = array.inputs()[1];
  if (is_made_by(x, "Broadcast") || is_made_by(x, "gather_backward")) std::swap(x, y);
  if (is_made_by(y, "Broadcast")) {
    const mx::array& small = y.inputs()[0];
    const bool is_row = small.ndim() && small.shape(-1) == x.shape(-1) && small.size() == size_t(x.shape(-1));
    if (sum ? is_row : small.size() == 1) become(sum ? "add" : "scale", {x, small});
  } else if (sum && is_made_by(y, "gather_backward")) {
    become("add_rows", {x, y.inputs()[0], y.inputs()[1]});
  } else if (sum) {
    become("add", {x, y});
  }
}

// In a graph that is not yet evaluated, kernels take over MLX's large sums, such as those that join the gradients of a
// residual connection or of a tied table. They work in place, in the arena and on all threads, and MLX would do none
// of that. They have no gradients, so the graph must not be differentiated afterwards.
void take_over_sums(std::vector<mx::array> pending) {
  std::unordered_set<std::uintptr_t> seen;
  while (!pending.empty()) {
    mx::array array = std::move(pending.back());
    pending.pop_back();
    if (array.status() != mx::array::unscheduled || !seen.insert(array.id()).second) continue;
    take_over(array, 16384);
    pending.insert(pending.end(), array.inputs().begin(), array.inputs().end());
  }
}

// Runs the kernels and the sums that `array` depends on, and leaves the rest of its graph to MLX. mx::eval would wake
// the thread of its stream twice for each kernel, which takes longer than a kernel does on a short text.
void run_kernels(mx::array& array, std::unordered_set<std::uintptr_t>& seen) {
  if (array.status() != mx::array::unscheduled || !seen.insert(array.id()).second) return;
  take_over(array, 1);
  for (mx::array& input : array.inputs()) run_kernels(input, seen);
  const auto native = std::dynamic_pointer_cast<Native>(array.primitive_ptr());
  if (!native) return;
  if (!std::ranges::all_of(array.inputs(), &mx::array::is_available)) mx::eval(array.inputs());
  std::vector<mx::array> outputs = array.outputs();
  native->compute(array.inputs(), outputs);
  for (const mx::array& output : outputs) output.set_status(mx::array::available);
  array.detach();
}

// A file from its ninth byte on, as float32. Its first eight bytes stand where MLX expects a buffer's size.
std::optional<mx::array> map_file(int descriptor, size_t size) {
  if (!buffers_are_as_expected() || size < 12 || size / 4 > INT32_MAX) return std::nullopt;
  void* start = mmap(nullptr, size, PROT_READ, MAP_PRIVATE | MAP_POPULATE, descriptor, 0);
  if (start == MAP_FAILED) return std::nullopt;
  mx::allocator::Data data(mx::allocator::Buffer(start), [=](mx::allocator::Buffer) { munmap(start, size); });
  return mx::array(std::move(data), mx::Shape{int(size / 4 - 2)}, mx::float32);
}

// Part of a file as float32, in the arena: its huge pages make weights quicker to load, and quicker to read in a pass.
std::optional<mx::array> read_file(int descriptor, size_t offset, int count) {
  mx::array array(mx::Shape{count}, mx::float32, nullptr, {});
  allocate(array, true);
  array.set_status(mx::array::available);
  std::atomic<bool> whole = true;
  const std::lock_guard lock(one_at_a_time);
  parallel_ranges(count, 1, [&](Size begin, Size end) {
    const ssize_t bytes = 4 * (end - begin);
    if (pread(descriptor, array.data<float>() + begin, bytes, offset + 4 * begin) != bytes) whole = false;
  });
  return whole ? std::optional(array) : std::nullopt;
}

}  // namespace

Scratch::Scratch(Size count) {
  const auto array = std::make_shared<mx::array>(mx::Shape{int(count / 1024 + 1), 1024}, mx::float32, nullptr,
                                                 std::vector<mx::array>{});
  allocate(*array);
  data = array->data<float>();
  owner = array;
}

bool add_kernel(const char* name, Kernel kernel) { return kernels().emplace(name, kernel).second; }

NB_MODULE(mlx_mlm_kernels, module) {
  module.def("run", &run);
  module.def("take_over_sums", &take_over_sums);
  module.def("has_bfloat16", [] { return multiply_in_bfloat16 != nullptr; });
  module.def("run_kernels", [](std::vector<mx::array> arrays) {
    const nanobind::gil_scoped_release others_may_run;
    std::unordered_set<std::uintptr_t> seen;
    for (mx::array& array : arrays) run_kernels(array, seen);
  });
  module.def("placeholder", [](const mx::array& like) { return mx::array(like.shape(), like.dtype(), nullptr, {}); });
  nanobind::class_<Recording>(module, "Recording")
      .def(nanobind::init<const std::vector<mx::array>&, const std::vector<mx::array>&>())
      .def("replay", &Recording::replay);
  module.def("map_file", &map_file);
  module.def("read_file", &read_file);
  module.def("release", [] { arena().release(); });
  // The array is there to prove that MLX's Python objects can be read by this build of nanobind.
  module.def("start", [](int threads, const mx::array&) { start_threads(threads); });
}
