// Dropout, which is its own backward pass. in: x, noise. numbers: see Dropout.
#include "kernel.h"
#include "math.h"

KERNEL(dropout) {
  const Size width = call.in[0].columns;
  parallel_ranges(call.in[0].rows, width, [&](Size begin, Size end) {
    const Dropout drop(call.numbers.data());
    for (Size row = begin; row < end; row++) {
      const float* x = call.in[0].row(row);
      float* y = call.out[0].row(row);
      const uint32_t seed = random_bits(call.in[1].row<uint32_t>()[row], drop.site);
#pragma omp simd
      for (int i = 0; i < int(width); i++) y[i] = x[i] * drop.factor(seed, i);
    }
  });
}
