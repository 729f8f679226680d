// Rows of a table. An index outside it gives NaN, where MLX would read stray memory.
#include <cmath>

#include "kernel.h"

// in: table, index.
KERNEL(gather) {
  const Tensor &table = call.in[0], &y = call.out[0];
  const int32_t* index = call.in[1].row<int32_t>();
  parallel_ranges(y.rows, y.columns, [&](Size begin, Size end) {
    for (Size row = begin; row < end; row++)
      if (index[row] >= 0 && index[row] < table.rows)
        std::copy_n(table.row(index[row]), y.columns, y.row(row));
      else
        std::fill_n(y.row(row), y.columns, NAN);
  });
}

// in: dy, index. Each task owns a range of the table, so sums need no atomics and always have the same order.
KERNEL(gather_backward) {
  const Tensor &dy = call.in[0], &table = call.out[0];
  const int32_t* index = call.in[1].row<int32_t>();
  const Size tasks = std::min<Size>(table.rows, 4 * thread_count()), width = table.columns;
  parallel(tasks, [&](Size task) {
    const Size begin = table.rows * task / tasks, end = table.rows * (task + 1) / tasks;
    std::fill(table.row(begin), table.row(end), 0.0f);
    for (Size row = 0; row < dy.rows; row++) {
      if (index[row] < begin || index[row] >= end) continue;
      float* sum = table.row(index[row]);
      const float* part = dy.row(row);
#pragma omp simd
      for (Size i = 0; i < width; i++) sum[i] += part[i];
    }
  });
}
