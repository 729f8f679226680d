// An activation, or with BACKWARD the gradient of its input. If GATED, a row of x is values and then their gates.
// Each thread takes RUN neighbouring columns, and the width is a multiple of RUN.

const int row = int(thread_position_in_grid.y);
const int column = int(thread_position_in_grid.x) * RUN;
const int width = GATED ? x_shape[1] / 2 : x_shape[1];
if (row >= x_shape[0] || column >= width) {
  return;
}
const size_t in_x = size_t(row) * size_t(x_shape[1]) + size_t(column);
const size_t in_y = size_t(row) * size_t(width) + size_t(column);

// All the reads come before the writes: the compiler cannot tell that the buffers do not overlap.
float2 points[RUN];
float gates[RUN];
float grads[RUN];
MLM_UNROLL
for (int i = 0; i < RUN; i++) {
  points[i] = mlm::activation<FUNCTION>(float(x[in_x + i]));
  gates[i] = GATED ? float(x[in_x + width + i]) : 1.0f;
  grads[i] = BACKWARD ? float(dy[in_y + i]) : 0.0f;
}
MLM_UNROLL
for (int i = 0; i < RUN; i++) {
  if (BACKWARD) {
    result[in_x + i] = T(grads[i] * gates[i] * points[i].y);
  } else {
    result[in_y + i] = T(points[i].x * gates[i]);
  }
}
if (BACKWARD && GATED) {
  MLM_UNROLL
  for (int i = 0; i < RUN; i++) {
    result[in_x + width + i] = T(grads[i] * points[i].x);
  }
}
