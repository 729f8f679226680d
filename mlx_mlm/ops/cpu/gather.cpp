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

// Adds each row of dy to the table's row at its index. The table starts from `start`, or from zero if that is absent.
// Each task owns a range of the table, so sums need no atomics and always have the same order.
static void scatter(const Tensor& start, const Tensor& dy, const int32_t* index, const Tensor& table) {
  const Size tasks = std::min<Size>(table.rows, 4 * thread_count()), width = table.columns;
  parallel(tasks, [&](Size task) {
    const Size begin = table.rows * task / tasks, end = table.rows * (task + 1) / tasks;
    if (!start.data)
      std::fill(table.row(begin), table.row(end), 0.0f);
    else if (start.data != table.data)
      std::copy(start.row(begin), start.row(end), table.row(begin));
    for (Size row = 0; row < dy.rows; row++) {
      if (index[row] < begin || index[row] >= end) continue;
      float* sum = table.row(index[row]);
      const float* part = dy.row(row);
#pragma omp simd
      for (Size i = 0; i < width; i++) sum[i] += part[i];
    }
  });
}

// in: dy, index.
KERNEL(gather_backward) { scatter({}, call.in[0], call.in[1].row<int32_t>(), call.out[0]); }

// A gradient of the table, plus gather_backward. in: that gradient, dy, index.
KERNEL(add_rows) { scatter(call.in[0], call.in[1], call.in[2].row<int32_t>(), call.out[0]); }
