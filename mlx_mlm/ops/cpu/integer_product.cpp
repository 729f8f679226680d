// A linear layer with integer products. The weights are in MLX's 8-bit format, and x is rounded in the same groups:
//   a weight is level * scale + bias, with levels from 0 to 255;
//   a value of x is level * step + centre, with levels from -127 to 127.
// A group's dot product is then
//   scale * step * (the levels' dot product) + bias * (the sum of x) + (scale * the sum of weight levels) * centre.
#include "panels.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace {

// Each lane of the result gains the dot product of four weights and four values of x. Without an instruction for an
// unsigned and a signed byte, the weights are lowered by WEIGHT_SHIFT to make them signed.
#if defined(__AVX512VNNI__)
constexpr int WEIGHT_SHIFT = 0;
INLINE Integers add_dots(Integers sums, Integers weights, Integers x) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(x));  // With the intrinsic, GCC copies every sum.
  return sums;
}
#elif defined(__AVXVNNI__) && !defined(__AVX512F__)
constexpr int WEIGHT_SHIFT = 0;
INLINE Integers add_dots(Integers sums, Integers weights, Integers x) {
  return Integers(_mm256_dpbusd_avx_epi32(__m256i(sums), __m256i(weights), __m256i(x)));
}
#elif defined(__AVX512BW__)
constexpr int WEIGHT_SHIFT = 128;
INLINE Integers add_dots(Integers sums, Integers weights, Integers x) {
  const __m512i w = __m512i(weights), values = __m512i(x);
  const __m512i signed_x = _mm512_mask_sub_epi8(values, _mm512_movepi8_mask(w), _mm512_setzero_si512(), values);
  return sums + Integers(_mm512_madd_epi16(_mm512_maddubs_epi16(_mm512_abs_epi8(w), signed_x), _mm512_set1_epi16(1)));
}
#elif defined(__AVX2__) && !defined(__AVX512F__)
constexpr int WEIGHT_SHIFT = 128;  // With the sign moved to x, two products never exceed 16 bits.
INLINE Integers add_dots(Integers sums, Integers weights, Integers x) {
  const __m256i w = __m256i(weights), pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(__m256i(x), w));
  return sums + Integers(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
}
#elif defined(__ARM_FEATURE_DOTPROD)
constexpr int WEIGHT_SHIFT = 128;
INLINE Integers add_dots(Integers sums, Integers weights, Integers x) {
  return Integers(vdotq_s32(int32x4_t(sums), int8x16_t(weights), int8x16_t(x)));
}
#elif defined(__aarch64__)
constexpr int WEIGHT_SHIFT = 128;
INLINE Integers add_dots(Integers sums, Integers weights, Integers x) {
  const int8x16_t w = int8x16_t(weights), values = int8x16_t(x);
  const int16x8_t pairs = vpaddq_s16(vmull_s8(vget_low_s8(w), vget_low_s8(values)), vmull_high_s8(w, values));
  return Integers(vpadalq_s16(int32x4_t(sums), pairs));
}
#else
constexpr int WEIGHT_SHIFT = 128;
INLINE Integers add_dots(Integers sums, Integers weights, Integers x) {
  UNROLLED for (int shift = 0; shift < 32; shift += 8) sums += (weights << shift >> 24) * (x << shift >> 24);
  return sums;
}
#endif

// x in levels. For each group there is a step, and two terms: the sum of the rounded values, and the centre.
struct Rounded {
  const Size group, groups, words;  // values in a group, and groups and 32-bit words in a row
  const Scratch memory;
  float *steps, *terms;
  int32_t* levels;

  Rounded(const Tensor& x, Size group)
      : group(group), groups(x.columns / group), words(x.columns / 4), memory(x.rows * (3 * groups + words)) {
    steps = memory.data;
    terms = steps + x.rows * groups;
    levels = reinterpret_cast<int32_t*>(terms + 2 * x.rows * groups);
    const Size count = x.rows * groups;
    parallel_ranges((count + LANES - 1) / LANES, 4 * LANES * group, [&](Size begin, Size end) {
      for (Size first = begin * LANES; first < end * LANES; first += LANES)
        round_groups(x.row() + first * group, first, std::min<Size>(LANES, count - first));
    });
  }

  // Up to LANES groups, each of which has one lane of the statistics. A NaN or an infinity makes its sum NaN.
  void round_groups(const float* x, Size first, Size count) const {
    constexpr float rounder = 12582912.0f;  // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
    const auto lower = [](Floats a, Floats b) { return a < b ? a : b; };
    const auto higher = [](Floats a, Floats b) { return a > b ? a : b; };
    Floats lows[LANES], highs[LANES], sums[LANES];
    for (Size g = 0; g < LANES; g++) {
      const float* values = x + std::min(g, count - 1) * group;
      Floats low = load(values), high = low;
      for (Size i = LANES; i < group; i += LANES) {
        low = lower(low, load(values + i));
        high = higher(high, load(values + i));
      }
      lows[g] = low;
      highs[g] = high;
    }
    const Floats low = reduce_each(lows, lower), high = reduce_each(highs, higher);
    const Floats centre = (low + high) * 0.5f, step = higher((high - low) * (1.0f / 254), Floats{} + 1e-30f);
    const Floats inverse = 1 / step;
    alignas(64) uint32_t shifted[LANES * 128];
    for (Size g = 0; g < LANES; g++) {
      Floats sum{};
      for (Size i = g * group; g < count && i < (g + 1) * group; i += LANES) {
        const Floats level = (load(x + i) - centre[g]) * inverse[g] + rounder;
        __builtin_prefetch(x + i + LANES * group);
        store(shifted + i, level);
        sum += level - rounder;
      }
      sums[g] = sum;
    }
    uint8_t* __restrict bytes = reinterpret_cast<uint8_t*>(levels) + first * group;
    for (Size i = 0, size = count * group; i < size; i++) bytes[i] = shifted[i];
    const Floats sum = reduce_each(sums, [](Floats a, Floats b) { return a + b; }) * step + centre * float(group);
    for (Size g = 0; g < count; g++) {
      steps[first + g] = step[g];
      terms[2 * (first + g)] = sum[g];
      terms[2 * (first + g) + 1] = centre[g];
    }
  }
};

// Some groups of a panel, transposed. `terms` has the two factors that meet each group's terms of x.
struct Block {
  Size first, groups;
  Floats *levels, *scales, *terms;
};

template <int ROWS>
__attribute__((noinline)) void multiply_tile(const Rounded& x, Size row, const Block& block, const Sums& place,
                                             Ahead ahead) {
  const Size words = x.group / 4, stride = x.words, groups = x.groups;
  const int32_t* levels = x.levels + row * stride + block.first * words;
  const float* steps = x.steps + row * groups + block.first;
  const auto* weights = reinterpret_cast<const Integers*>(block.levels);
  const Floats* scales = block.scales;
  Floats sums[ROWS][TILE_VECTORS];
  place.read(sums);
  add_products(sums, x.terms + 2 * (row * groups + block.first), 2 * groups, 1, block.terms, 2 * block.groups, [] {});
  // The integers need all the registers, so the sums wait in memory.
  volatile Floats waiting[ROWS][TILE_VECTORS];
  UNROLLED for (int i = 0; i < ROWS; i++) UNROLLED for (int v = 0; v < TILE_VECTORS; v++) waiting[i][v] = sums[i][v];
  for (Size left = block.groups; left; left--, steps++, scales += TILE_VECTORS) {
    Integers dots[ROWS][TILE_VECTORS] = {};
    const int32_t* end = levels + words;
    do {
      ahead.next();
      UNROLLED for (int i = 0; i < ROWS; i++) {
        const Integers values = Integers{} + levels[i * stride];
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) dots[i][v] = add_dots(dots[i][v], weights[v], values);
      }
      weights += TILE_VECTORS;
    } while (++levels < end);
    UNROLLED for (int i = 0; i < ROWS; i++) {
      const float step = steps[i * groups];
      UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
        waiting[i][v] = waiting[i][v] + __builtin_convertvector(dots[i][v], Floats) * scales[v] * step;
    }
  }
  UNROLLED for (int i = 0; i < ROWS; i++) UNROLLED for (int v = 0; v < TILE_VECTORS; v++) sums[i][v] = waiting[i][v];
  place.write(sums);
}

// Completes a block whose levels, scales and biases have been transposed.
void finish_block(const Block& block, Size words) {
  auto* levels = reinterpret_cast<Integers*>(block.levels);
  for (Size g = 0; g < block.groups; g++) {
    Integers sums[TILE_VECTORS] = {};
    for (Size k = 0; k < words; k++, levels += TILE_VECTORS)
      UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
        if (WEIGHT_SHIFT) levels[v] ^= int32_t(0x80808080);
        sums[v] = add_dots(sums[v], levels[v], Integers{} + 0x01010101);
      }
    UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
      const Floats scale = block.scales[g * TILE_VECTORS + v];
      block.terms[2 * g * TILE_VECTORS + v] += scale * float(WEIGHT_SHIFT);
      block.terms[(2 * g + 1) * TILE_VECTORS + v] = scale * __builtin_convertvector(sums[v], Floats);
    }
  }
}

void multiply_rounded(const Rounded& x, const Tensor* matrix, const Tensor& y) {
  const Tensor &levels = matrix[0], &scales = matrix[1], &biases = matrix[2], &bias = matrix[3];
  const Size words = x.group / 4, most = BLOCK_WORDS / words;
  each_panel(y, x.words, [&](const Panel& panel) {
    Block block{0, 0, thread_vectors((BLOCK_WORDS + 3 * most) * TILE_VECTORS), nullptr, nullptr};
    block.scales = block.levels + BLOCK_WORDS * TILE_VECTORS;
    block.terms = block.scales + most * TILE_VECTORS;
    Fetcher fetcher(levels, panel, x.words);
    for (; block.first < x.groups; block.first += most) {
      block.groups = std::min(most, x.groups - block.first);
      transpose_panel(levels.row(panel.left) + block.first * words, x.words, panel.columns, block.groups * words,
                      block.levels, TILE_VECTORS, [&] { fetcher.after_square(); });
      const auto transpose_groups = [&](const Tensor& from, Floats* to, Size step) {
        transpose_panel(from.row(panel.left) + block.first, x.groups, panel.columns, block.groups, to, step, [] {});
      };
      transpose_groups(scales, block.scales, TILE_VECTORS);
      transpose_groups(biases, block.terms, 2 * TILE_VECTORS);
      finish_block(block, words);
      each_tile(y, panel, bias.row(), block.first > 0, [&](auto rows, Size row, const Sums& sums) {
        multiply_tile<rows()>(x, row, block, sums, fetcher.for_tile(block.groups * words));
      });
    }
  });
}

}  // namespace

// in: x, then for each output the levels, the scales, the biases, and a bias or none. All have one size of group.
KERNEL(integer_product) {
  const Rounded x(call.in[0], call.in[0].columns / call.in[2].columns);
  for (size_t i = 0; i < call.out.size(); i++) multiply_rounded(x, &call.in[1 + 4 * i], call.out[i]);
}
