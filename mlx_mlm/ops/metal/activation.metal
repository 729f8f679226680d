// An activation, or with BACKWARD the gradient of its input. If GATED, a row of x is values and then their gates.
// Each thread takes RUN neighbouring columns, and the width is a multiple of RUN.

const int row = int(thread_position_in_grid.y);
const int column = int(thread_position_in_grid.x) * RUN;
const int width = GATED ? x_shape[1] / 2 : x_shape[1];
if (row >= x_shape[0] || column >= width) {
  return;
}
const size_t wide = size_t(row) * size_t(x_shape[1]) + size_t(column);
const size_t narrow = size_t(row) * size_t(width) + size_t(column);

// All the reads come before the writes: the compiler cannot tell that the buffers are apart.
float2 found[RUN];
float gates[RUN];
float slopes[RUN];
MLM_UNROLL
for (int i = 0; i < RUN; i++) {
  found[i] = mlm::activation<FUNCTION>(float(x[wide + i]));
  gates[i] = GATED ? float(x[wide + width + i]) : 1.0f;
  slopes[i] = BACKWARD ? float(dy[narrow + i]) : 0.0f;
}
MLM_UNROLL
for (int i = 0; i < RUN; i++) {
  if (BACKWARD) {
    result[wide + i] = T(slopes[i] * gates[i] * found[i].y);
  } else {
    result[narrow + i] = T(found[i].x * gates[i]);
  }
}
if (BACKWARD && GATED) {
  MLM_UNROLL
  for (int i = 0; i < RUN; i++) {
    result[wide + width + i] = T(slopes[i] * found[i].x);
  }
}
