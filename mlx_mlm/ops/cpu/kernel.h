// What a kernel sees: plain row-major buffers, threads and matrix products. Only the binding knows about MLX.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <vector>

using Size = int64_t;

// A matrix of 4-byte elements. An array of one dimension is a single row; an absent one has no data.
struct Tensor {
  void* data = nullptr;
  Size rows = 0, columns = 0;

  template <class T = float>
  T* row(Size index = 0) const {
    return data ? static_cast<T*>(data) + index * columns : nullptr;
  }
  Size size() const { return rows * columns; }
};

// Outputs are uninitialised, or share their memory with the input of the same index if the caller allows it.
struct Call {
  std::vector<Tensor> in, out;
  std::vector<double> numbers;
};

using Kernel = void (*)(const Call&);
bool add_kernel(const char* name, Kernel kernel);

#define KERNEL(name)                                              \
  static void name(const Call& call);                             \
  static const bool name##_was_added = add_kernel(#name, name);   \
  static void name(const Call& call)

// Uninitialised working memory that is not kept between calls.
struct Scratch {
  explicit Scratch(Size count);
  std::shared_ptr<void> owner;
  float* data;
};

void start_threads(int count);
int thread_count();

// Runs task(0) to task(count - 1). Any thread may take any task, so results must not depend on which one does.
void parallel(Size count, const std::function<void(Size)>& task);

// Runs body(begin, end) over 0..count in pieces, where one item stands for `width` elements.
template <class Body>
void parallel_ranges(Size count, Size width, Body body) {
  const Size step = std::max<Size>(1, 32768 / std::max<Size>(1, width));
  parallel((count + step - 1) / step, [&](Size task) { body(task * step, std::min(count, (task + 1) * step)); });
}

// A matrix inside a larger buffer, to be read transposed if `transposed`.
struct View {
  const float* data;
  Size stride;
  bool transposed = false;
};

// c (m, n) = a (m, k) b (k, n), added to what c holds if `add`. On the calling thread.
void multiply(Size m, Size n, Size k, View a, View b, float* c, Size stride, bool add);

// The same on all threads, for a contiguous c. Unless `add`, each row of c starts from `bias`, if there is one.
void multiply_in_parallel(Size m, Size n, Size k, View a, View b, float* c, bool add, const float* bias = nullptr);

// Ways to do those two, for sizes that are not zero. Each is null if the processor lacks its instructions.
using SerialProduct = void (*)(Size m, Size n, Size k, View a, View b, float* c, Size stride, bool add);
using Product = void (*)(Size m, Size n, Size k, View a, View b, float* c, bool add, const float* bias);
extern const SerialProduct multiply_alone_with_avx512;
extern const Product multiply_with_avx512, multiply_in_bfloat16;

// Whether products in float32 may use AVX-512. They follow OpenBLAS, which OPENBLAS_CORETYPE=Haswell holds to AVX2.
bool may_use_avx512();

// Whether multiply_in_parallel rounds to bfloat16. It is set for each call of a kernel.
inline bool products_in_bfloat16 = false;

// Adds each column of x (rows, columns) to sums.
void add_columns(const float* x, Size rows, Size columns, float* sums);
