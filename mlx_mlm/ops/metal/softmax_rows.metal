// From scaled scores (spans, heads, queries, keys) to weights: the mask, the softmax and dropout. With BACKWARD, also
// from the gradient of those weights to that of the unscaled scores. One SIMD group takes one query of one head.
// It reads only the scores that the query sees; the second and third reads of them should find them in the cache.

const int lane = int(thread_index_in_simdgroup);
const int row = int(threadgroup_position_in_grid.x) * SIMDGROUPS + int(simdgroup_index_in_threadgroup);
const int head = int(threadgroup_position_in_grid.y);
const int span = int(threadgroup_position_in_grid.z);
const int size = scores_shape[3];
if (row >= scores_shape[2]) {
  return;
}
const int query = span * scores_shape[2] + row;
const size_t first = (size_t(span * scores_shape[1] + head) * size_t(scores_shape[2]) + size_t(row)) * size_t(size);
const int key = first_key + span * key_step;  // the number of the row's first key
const int begin = metal::max(low[query] - key, 0);
const int end = metal::min(high[query] - key, size);
const uint seed = DROPOUT ? mlm::head_seed(seeds[query], head, start[query]) : 0u;

float peak = -FLT_MAX;
for (int column = begin + lane; column < end; column += mlm::LANES) {
  peak = metal::max(peak, float(scores[first + column]));
}
peak = metal::simd_max(peak);

float total = 0.0f;
float mean = 0.0f;
for (int column = begin + lane; column < end; column += mlm::LANES) {
  const float power = mlm::power_of_two(mlm::LOG2_E * (float(scores[first + column]) - peak));
  total += power;
  if (BACKWARD) {
    const float factor = DROPOUT ? mlm::dropout_factor(seed, key + column, threshold, kept_scale) : 1.0f;
    mean += power * factor * float(dweights[first + column]);
  }
}
const float share = 1.0f / metal::simd_sum(total);
mean = metal::simd_sum(mean) * share;

for (int column = lane; column < size; column += mlm::LANES) {
  float kept = 0.0f;
  float dscore = 0.0f;
  if (column >= begin && column < end) {
    const float weight = share * mlm::power_of_two(mlm::LOG2_E * (float(scores[first + column]) - peak));
    const float factor = DROPOUT ? mlm::dropout_factor(seed, key + column, threshold, kept_scale) : 1.0f;
    kept = weight * factor;
    if (BACKWARD) {
      dscore = scale * weight * (factor * float(dweights[first + column]) - mean);
    }
  }
  weights[first + column] = T(kept);
  if (BACKWARD) {
    dscores[first + column] = T(dscore);
  }
}
