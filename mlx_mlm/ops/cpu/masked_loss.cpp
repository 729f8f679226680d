// The fused masked loss, which can also sample a token from each row's distribution.
#include "vocabulary_loss.h"

namespace {

constexpr Size block_size = 256;  // as in sampling.py, which explains the method

// Samples an index in proportion to its mass: the arg-max of mass / exponential noise, as in the Gumbel-max trick.
template <class Mass>
Size gumbel_argmax(Size count, uint32_t seed, uint32_t first_counter, Mass mass) {
  Size best = 0;
  float maximum = 0;
  for (Size i = 0; i < count; i++) {
    const float uniform = ((random_bits(seed, first_counter + i) >> 9) + 0.5f) * 0x1p-23f;
    if (const float score = mass(i) / -std::log(uniform); score > maximum) maximum = score, best = i;
  }
  return best;
}

int32_t sample(const float* masses, Size size, uint32_t seed) {
  const auto length = [&](Size block) { return std::min(block_size, size - block * block_size); };
  const Size block = gumbel_argmax((size + block_size - 1) / block_size, seed, block_size, [&](Size block) {
    const float* own = masses + block * block_size;
    const Size count = length(block);
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (Size i = 0; i < count; i++) sum += own[i];
    return sum;
  });
  return block * block_size +
         gumbel_argmax(length(block), seed, 0, [&](Size i) { return masses[block * block_size + i]; });
}

}  // namespace

// in: also seeds, or none. statistics (int32): each row's prediction, and with seeds its sample.
KERNEL(masked_loss) {
  const Size size = call.in[1].rows;
  const int32_t* ids = call.in[3].row<int32_t>();
  const uint32_t* seeds = call.in[5].row<uint32_t>();
  const float smoothing = call.numbers[0];
  int32_t* statistics = call.out[1].row<int32_t>();
  std::fill_n(statistics, call.out[1].size(), -1);
  score_in_chunks(
      call, [](Size, Size) {},
      [&](Size row, Size, float* logits) {
        const CrossEntropy scored(logits, size, largest(logits, size), ids[row], smoothing);
        call.out[0].row()[row] = scored.loss;
        statistics[seeds ? 2 * row : row] = scored.prediction;
        if (seeds) statistics[2 * row + 1] = sample(logits, size, seeds[row]);
        if (call.out.size() > 2) scored.differentiate(logits, size, ids[row], call.in[4].row()[row], smoothing);
      });
}
