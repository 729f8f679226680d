// Layer normalisation of float32 rows, written in T. One SIMD group takes one row, and reads it once.

constexpr int COUNT = (WIDTH + mlm::LANES - 1) / mlm::LANES;
const int lane = int(thread_index_in_simdgroup);
const int row = int(threadgroup_position_in_grid.x) * SIMDGROUPS + int(simdgroup_index_in_threadgroup);
if (row >= x_shape[0]) {
  return;
}
const size_t start = size_t(row) * size_t(WIDTH);

float values[COUNT];
MLM_UNROLL
for (int i = 0; i < COUNT; i++) {
  const int column = i * mlm::LANES + lane;
  values[i] = column < WIDTH ? x[start + column] : 0.0f;
}
mlm::normalise<WIDTH, COUNT>(values, lane, eps);
MLM_UNROLL
for (int i = 0; i < COUNT; i++) {
  const int column = i * mlm::LANES + lane;
  if (column < WIDTH) {
    y[start + column] = T(values[i] * weight[column] + (BIASED ? offset[column] : 0.0f));
  }
}
