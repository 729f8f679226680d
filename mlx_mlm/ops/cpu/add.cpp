// The sum of a residual connection. MLX would add on one thread, and the kernels would wait for it.
#include "kernel.h"

// in: x, and y, which has the same shape or is one row.
KERNEL(add) {
  const Tensor &x = call.in[0], &y = call.in[1];
  parallel_ranges(x.rows, x.columns, [&](Size begin, Size end) {
    for (Size row = begin; row < end; row++) {
      const float *a = x.row(row), *b = y.row(y.rows == 1 ? 0 : row);
      float* sum = call.out[0].row(row);
#pragma omp simd
      for (Size i = 0; i < x.columns; i++) sum[i] = a[i] + b[i];
    }
  });
}
