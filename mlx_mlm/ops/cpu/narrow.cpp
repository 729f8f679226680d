// Products with matrices that are stored in under 32 bits, and the low-rank update of LoRA.
#include "narrow.h"

// in: words, scales or none, biases or none. numbers: the format.
KERNEL(widen) { Narrow(call).widen_in_parallel(call.out[0].row()); }

// in: as above, then x, and a bias or none. numbers: the format, whether the matrix is transposed.
KERNEL(narrow_product) {
  const Narrow matrix(call);
  const Tensor &x = call.in[3], &y = call.out[0];
  const Scratch wide(matrix.rows * matrix.columns);
  matrix.widen_in_parallel(wide.data);
  multiply_in_parallel(y.rows, y.columns, x.columns, {x.row(), x.columns},
                       {wide.data, matrix.columns, bool(call.numbers[1])}, y.row(), false, call.in[4].row());
}

// c + a b. in: c, a, b. numbers: whether b is transposed.
KERNEL(add_product) {
  const Tensor &c = call.in[0], &a = call.in[1], &b = call.in[2], &sum = call.out[0];
  if (sum.data != c.data) std::copy_n(c.row(), c.size(), sum.row());
  multiply_in_parallel(c.rows, c.columns, a.columns, {a.row(), a.columns}, {b.row(), b.columns, bool(call.numbers[0])},
                       sum.row(), true);
}
