// Matrix products in bfloat16, for processors with AVX512-BF16. The arrays and the sums are float32: each operand is
// rounded while it is packed, so no 16-bit copy of it is kept.
//
// One instruction multiplies pairs of values that are neighbours along k. Such a pair is called a word here.
#include "kernel.h"

#if defined(__AVX512BF16__) && defined(__AVX512VL__) && defined(__AVX512BW__)

#include <immintrin.h>

#include <numeric>

namespace {

constexpr Size ROWS = 6, VECTORS = 4, WIDTH = 16 * VECTORS;  // of a tile of c, which is held in registers
constexpr Size MAX_DEPTH = 768, MAX_ROWS = 2304;             // of the part of a that is packed at a time
constexpr Size BLOCK_WORDS = 96 * 1024;                      // of b, to stay in a core's level-2 cache

constexpr Size divide_up(Size x, Size by) { return (x + by - 1) / by; }
constexpr Size round_up(Size x, Size unit) { return divide_up(x, unit) * unit; }

// The size of equal parts of at most `most`, so that the last is not much smaller than the others.
constexpr Size even_step(Size size, Size most, Size unit) {
  return round_up(divide_up(size, divide_up(size, most)), unit);
}

// A line is a row of a, or a column of b. `along` says that a line's values are next to each other in memory.
struct Operand {
  const float* data;
  Size stride;
  bool along;
  Size lines, depth;

  Operand part(Size line, Size most_lines, Size k, Size most_depth) const {
    return {data + (along ? line * stride + k : k * stride + line), stride, along, std::min(most_lines, lines - line),
            std::min(most_depth, depth - k)};
  }
};

using Square = __m256[8];  // eight words of eight lines

inline void transpose(Square& x) {
  Square pairs, fours;
  for (int i = 0; i < 8; i += 2) {
    pairs[i] = _mm256_unpacklo_ps(x[i], x[i + 1]);
    pairs[i + 1] = _mm256_unpackhi_ps(x[i], x[i + 1]);
  }
  for (int i = 0; i < 8; i += 4)
    for (int j = 0; j < 2; j++) {
      fours[i + 2 * j] = _mm256_shuffle_ps(pairs[i + j], pairs[i + j + 2], 0x44);
      fours[i + 2 * j + 1] = _mm256_shuffle_ps(pairs[i + j], pairs[i + j + 2], 0xEE);
    }
  for (int i = 0; i < 4; i++) {
    x[i] = _mm256_permute2f128_ps(fours[i], fours[i + 4], 0x20);
    x[i + 4] = _mm256_permute2f128_ps(fours[i], fours[i + 4], 0x31);
  }
}

// Calls store(line, word, square) for all of x, in the order of its memory. What lies beyond x is zero.
// A vector of the square is one line if `by_line`, and otherwise one word of each line.
template <class Store>
void round_squares(const Operand& x, Size lines, bool by_line, Store store) {
  const auto mask = [](Size count) { return __mmask16((1u << std::clamp<Size>(count, 0, 16)) - 1); };
  Square square;
  if (x.along) {
    for (Size line = 0; line < lines; line += 8)
      for (Size k = 0; k < x.depth; k += 16) {
        const __mmask16 present = mask(x.depth - k);
        for (Size i = 0; i < 8; i++) {
          const float* from = x.data + (line + i) * x.stride + k;
          __builtin_prefetch(from + 8 * x.stride);
          square[i] = (__m256)_mm512_cvtneps_pbh(_mm512_maskz_loadu_ps(line + i < x.lines ? present : 0, from));
        }
        if (!by_line) transpose(square);
        store(line, k / 2, square);
      }
    return;
  }
  const __m256i interleave = _mm256_setr_epi16(0, 8, 1, 9, 2, 10, 3, 11, 4, 12, 5, 13, 6, 14, 7, 15);
  for (Size k = 0; k < x.depth; k += 16)
    for (Size line = 0; line < lines; line += 8) {
      const __mmask8 present = mask(x.lines - line);
      const auto load = [&](Size depth) {
        const float* from = x.data + depth * x.stride + line;
        if (line % 16 == 0) __builtin_prefetch(from + 16 * x.stride, 0, 2);
        return _mm256_maskz_loadu_ps(depth < x.depth ? present : 0, from);
      };
      for (Size i = 0; i < 8; i++) {
        const auto halves = (__m256i)_mm256_cvtne2ps_pbh(load(k + 2 * i + 1), load(k + 2 * i));
        square[i] = (__m256)_mm256_permutexvar_epi16(interleave, halves);
      }
      if (by_line) transpose(square);
      store(line, k / 2, square);
    }
}

// To [row][word], with room for `words` in a row.
void pack_rows(const Operand& a, Size words, float* to) {
  round_squares(a, a.lines, true, [=](Size line, Size word, const Square& square) {
    for (Size i = 0; i < 8; i++) _mm256_storeu_ps(to + (line + i) * words + word, square[i]);
  });
}

// To [panel][word][column], where a panel is as wide as a tile.
void pack_columns(const Operand& b, Size words, float* to) {
  round_squares(b, round_up(b.lines, 16), false, [=](Size line, Size word, const Square& square) {
    float* first = to + (line / WIDTH * words + word) * WIDTH + line % WIDTH;
    for (Size i = 0; i < 8; i++) _mm256_storeu_ps(first + i * WIDTH, square[i]);
  });
}

// c = start + a b, for packed a and b. `start` is c itself, a bias with a stride of 0, or null.
struct Tile {
  const float *a, *b;
  Size words, rows, columns;
  View start;
  float* c;
  Size stride;
};

template <Size vectors>
__attribute__((noinline)) void multiply_tile(const Tile& tile) {
  const auto [a, b, words, rows, columns, start, c, stride] = tile;
  __m512 sums[ROWS][vectors] = {};
  const float* row[ROWS];
#pragma GCC unroll 8
  for (Size r = 0; r < ROWS; r++) {
    row[r] = a + std::min(r, rows - 1) * words;
    for (Size v = 0; v < vectors; v++) __builtin_prefetch(c + r * stride + 16 * v, 1, 2);
  }
#pragma GCC unroll 2
  for (Size word = 0; word < words; word++) {
    __m512 right[vectors];
#pragma GCC unroll 8
    for (Size v = 0; v < vectors; v++) right[v] = _mm512_loadu_ps(b + word * WIDTH + 16 * v);
#pragma GCC unroll 8
    for (Size r = 0; r < ROWS; r++) {
      const __m512 left = _mm512_set1_ps(row[r][word]);
#pragma GCC unroll 8
      for (Size v = 0; v < vectors; v++) sums[r][v] = _mm512_dpbf16_ps(sums[r][v], (__m512bh)left, (__m512bh)right[v]);
    }
  }
  const __mmask16 last = 0xFFFF >> (16 * vectors - columns);
#pragma GCC unroll 8
  for (Size r = 0; r < ROWS; r++) {
    if (r == rows) break;
#pragma GCC unroll 8
    for (Size v = 0; v < vectors; v++) {
      const __mmask16 present = v + 1 < vectors ? 0xFFFF : last;
      __m512 sum = sums[r][v];
      if (start.data) sum += _mm512_maskz_loadu_ps(present, start.data + r * start.stride + 16 * v);
      _mm512_mask_storeu_ps(c + r * stride + 16 * v, present, sum);
    }
  }
}

constexpr void (*tile_kernels[VECTORS])(const Tile&) = {multiply_tile<1>, multiply_tile<2>, multiply_tile<3>,
                                                        multiply_tile<4>};

// c = start + a b, for `rows` packed rows of a and a block of b, which is packed here.
void multiply_block(const float* a, Size rows, const Operand& b, View start, float* c, Size stride) {
  const Size words = round_up(b.depth, 16) / 2;
  thread_local std::vector<float> memory;
  memory.resize(std::max<size_t>(memory.size(), round_up(b.lines, WIDTH) * words + 16));
  float* packed = memory.data() + (-reinterpret_cast<uintptr_t>(memory.data()) & 63) / sizeof(float);
  pack_columns(b, words, packed);
  for (Size row = 0; row < rows; row += ROWS)
    for (Size column = 0; column < b.lines; column += WIDTH) {
      const Size columns = std::min(WIDTH, b.lines - column);
      const View from{start.data ? start.data + row * start.stride + column : nullptr, start.stride};
      tile_kernels[(columns - 1) / 16]({a + row * words, packed + column * words, words, std::min(ROWS, rows - row),
                                        columns, from, c + row * stride + column, stride});
    }
}

// c = start + a b, for a part of a that is small enough to pack at once. `packed` has room for it.
void multiply_part(const Operand& a, const Operand& b, View start, float* c, float* packed) {
  const Size words = round_up(a.depth, 16) / 2, band = a.along ? 48 : 192, threads = thread_count();
  parallel(divide_up(a.lines, band), [&](Size task) {
    pack_rows(a.part(task * band, band, 0, a.depth), words, packed + task * band * words);
  });
  // A task is a block of b's columns. Only if they do not divide among the threads are a's rows divided too.
  const Size panels = divide_up(b.lines, WIDTH);
  const Size blocks = std::min(panels, round_up(divide_up(panels, BLOCK_WORDS / words / WIDTH), threads));
  const Size height = round_up(divide_up(a.lines, threads / std::gcd(blocks, threads)), 8 * ROWS);
  parallel(blocks * divide_up(a.lines, height), [&](Size task) {
    const Size top = task / blocks * height, block = task % blocks;
    const Size left = panels * block / blocks * WIDTH, right = panels * (block + 1) / blocks * WIDTH;
    const View from{start.data ? start.data + top * start.stride + left : nullptr, start.stride};
    multiply_block(packed + top * words, std::min(height, a.lines - top), b.part(left, right - left, 0, b.depth), from,
                   c + top * b.lines + left, b.lines);
  });
}

void multiply_rounded(Size m, Size n, Size k, View a, View b, float* c, bool add, const float* bias) {
  const Operand left{a.data, a.stride, !a.transposed, m, k}, right{b.data, b.stride, b.transposed, n, k};
  const Size depth = even_step(k, MAX_DEPTH, 16), height = even_step(m, MAX_ROWS, 8 * ROWS);
  const Scratch packed(height * depth / 2);
  for (Size top = 0; top < m; top += height)
    for (Size first = 0; first < k; first += depth) {
      const View start = add || first ? View{c + top * n, n} : View{bias, 0};
      multiply_part(left.part(top, height, first, depth), right.part(0, n, first, depth), start, c + top * n,
                    packed.data);
    }
}

}  // namespace

const Product multiply_in_bfloat16 = multiply_rounded;

#else

const Product multiply_in_bfloat16 = nullptr;

#endif
