namespace mlm {

// One SIMD group holds a row: each lane has every 32nd column. Replaces the values with the normalised ones, and
// returns what they were multiplied by. Values past the width are zero, before and after.
template <int WIDTH, int COUNT>
inline float normalise(thread float* values, int lane, float eps) {
  float sum = 0.0f;
  MLM_UNROLL
  for (int i = 0; i < COUNT; i++) {
    sum += values[i];
  }
  const float mean = metal::simd_sum(sum) / float(WIDTH);
  float squares = 0.0f;
  MLM_UNROLL
  for (int i = 0; i < COUNT; i++) {
    values[i] = i * LANES + lane < WIDTH ? values[i] - mean : 0.0f;
    squares += values[i] * values[i];
  }
  const float factor = metal::precise::rsqrt(metal::simd_sum(squares) / float(WIDTH) + eps);
  MLM_UNROLL
  for (int i = 0; i < COUNT; i++) {
    values[i] *= factor;
  }
  return factor;
}

}  // namespace mlm
