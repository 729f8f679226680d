// The gradients of layer_norm.metal. One SIMD group takes ROWS rows in turn, and writes one row of partial sums for
// the weight and one for the bias. So there are no atomic additions, and the result is the same every time.

constexpr int COUNT = (WIDTH + mlm::LANES - 1) / mlm::LANES;
const int lane = int(thread_index_in_simdgroup);
const int part = int(threadgroup_position_in_grid.x) * SIMDGROUPS + int(simdgroup_index_in_threadgroup);
const int end = metal::min((part + 1) * ROWS, x_shape[0]);
if (part * ROWS >= end) {
  return;
}

float weight_sums[COUNT];
float offset_sums[COUNT];
MLM_UNROLL
for (int i = 0; i < COUNT; i++) {
  weight_sums[i] = 0.0f;
  offset_sums[i] = 0.0f;
}

for (int row = part * ROWS; row < end; row++) {
  const size_t start = size_t(row) * size_t(WIDTH);
  float values[COUNT];
  float grads[COUNT];
  MLM_UNROLL
  for (int i = 0; i < COUNT; i++) {
    const int column = i * mlm::LANES + lane;
    values[i] = column < WIDTH ? x[start + column] : 0.0f;
    grads[i] = column < WIDTH ? float(dy[start + column]) : 0.0f;
  }
  const float factor = mlm::normalise<WIDTH, COUNT>(values, lane, eps);

  float sum = 0.0f;
  float product = 0.0f;
  MLM_UNROLL
  for (int i = 0; i < COUNT; i++) {
    const int column = i * mlm::LANES + lane;
    weight_sums[i] += grads[i] * values[i];
    offset_sums[i] += grads[i];
    grads[i] *= column < WIDTH ? weight[column] : 0.0f;
    sum += grads[i];
    product += grads[i] * values[i];
  }
  const float mean = metal::simd_sum(sum) / float(WIDTH);
  const float mean_product = metal::simd_sum(product) / float(WIDTH);
  MLM_UNROLL
  for (int i = 0; i < COUNT; i++) {
    const int column = i * mlm::LANES + lane;
    if (column < WIDTH) {
      dx[start + column] = factor * (grads[i] - mean - values[i] * mean_product);
    }
  }
}

MLM_UNROLL
for (int i = 0; i < COUNT; i++) {
  const int column = i * mlm::LANES + lane;
  if (column < WIDTH) {
    dweight[size_t(part) * size_t(WIDTH) + column] = weight_sums[i];
    if (BIASED) {
      doffset[size_t(part) * size_t(WIDTH) + column] = offset_sums[i];
    }
  }
}
