// What several kernels share. It is Metal Shading Language 3.1, which macOS 14 has.

#define MLM_UNROLL _Pragma("clang loop unroll(full)")

namespace mlm {

constant constexpr int LANES = 32;
constant constexpr float LOG2_E = 1.44269504f;

// 2^x. Metal does not promise that the fast function passes a NaN on, and an overflow must not be hidden.
inline float power_of_two(float x) { return metal::isnan(x) ? x : metal::fast::exp2(x); }

// These three follow dropout.py, and drop the same values.
inline uint steps(int counter) { return uint(counter) * 0x9E3779B9u; }

inline uint random_bits(uint seed, uint counted_steps) {
  uint x = seed + counted_steps;
  x = (x ^ (x >> 16)) * 0x7FEB352Du;
  x = (x ^ (x >> 15)) * 0x846CA68Bu;
  return x ^ (x >> 16);
}

// A query's seed for one head, such that random_bits(seed, steps(key)) counts keys from the start of its document.
inline uint head_seed(uint seed, int head, int start) { return random_bits(seed, steps(head)) - steps(start); }

// What dropout multiplies a query's weight for a key by.
inline float dropout_factor(uint seed, int key, uint threshold, float kept_scale) {
  return random_bits(seed, steps(key)) >= threshold ? kept_scale : 0.0f;
}

}  // namespace mlm
