// Matrix products with AVX-512, in float32 or bfloat16. Unlike one call of OpenBLAS on each thread, the threads
// share the packing, take their work in small pieces, and fetch the next piece while they multiply.
//
// Arrays and sums are always float32. For bfloat16, an operand is rounded while it is packed, and no copy is kept.
// A word is the 32 bits that an instruction takes from a line: one float32, or two bfloat16 that are neighbours along k.
#include "kernel.h"

#if defined(__AVX512F__) && defined(__AVX512VL__) && defined(__AVX512BW__)

#include <immintrin.h>

#include <numeric>

namespace {

constexpr Size ROWS = 6, VECTORS = 4, WIDTH = 16 * VECTORS;  // of a tile of c, which is held in registers
constexpr Size MAX_WORDS = 768, MAX_ROWS = 1056;             // of the part of a that is packed at a time
constexpr Size BLOCK_WORDS = 96 * 1024;                      // of b, to stay in a core's level-2 cache

// `along` gives eight words of one line, and `across` one word of 16 lines, whose values at depth k are load(k).
struct Float32 {
  static constexpr Size PER_WORD = 1;
  static __m256 along(const float* from, __mmask16 present) { return _mm256_maskz_loadu_ps(present, from); }
  static __m512 across(auto load, Size word) { return load(word); }
  static __m512 add_product(__m512 sum, __m512 a, __m512 b) { return _mm512_fmadd_ps(a, b, sum); }
};

#if defined(__AVX512BF16__)
struct Bfloat16 {
  static constexpr Size PER_WORD = 2;
  static __m256 along(const float* from, __mmask16 present) {
    return (__m256)_mm512_cvtneps_pbh(_mm512_maskz_loadu_ps(present, from));
  }
  static __m512 across(auto load, Size word) {
    static constexpr uint16_t interleave[] = {0, 16, 1, 17, 2,  18, 3,  19, 4,  20, 5,  21, 6,  22, 7,  23,
                                              8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
    const auto halves = (__m512i)_mm512_cvtne2ps_pbh(load(2 * word + 1), load(2 * word));
    return (__m512)_mm512_permutexvar_epi16(_mm512_loadu_si512(interleave), halves);
  }
  static __m512 add_product(__m512 sum, __m512 a, __m512 b) { return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b); }
};
#endif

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

  // In a line, and the room for them when they are packed.
  template <class Format>
  Size words() const { return divide_up(depth, Format::PER_WORD); }
  template <class Format>
  Size room() const { return round_up(words<Format>(), 8); }
};

// Asks for an operand's memory, a few cache lines at a time.
class Prefetcher {
 public:
  Prefetcher(const Operand& x, Size calls)
      : run_(x.data), stride_(x.stride), runs_(x.along ? x.lines : x.depth), length_(x.along ? x.depth : x.lines),
        each_(std::min<Size>(48, divide_up(runs_ * divide_up(length_, 16), calls))) {}

  void next() {
    for (Size i = 0; i < each_ && runs_ > 0; i++) {
      __builtin_prefetch(run_ + at_, 0, 2);
      if ((at_ += 16) >= length_) at_ = 0, run_ += stride_, runs_--;
    }
  }

 private:
  const float* run_;
  Size stride_, runs_, length_, each_, at_ = 0;
};

inline __attribute__((always_inline)) void transpose(__m256 (&x)[8]) {
  __m256 pairs[8], fours[8];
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

inline __mmask16 first_lanes(Size count) { return (1u << std::clamp<Size>(count, 0, 16)) - 1; }

// Eight words of a line that lies along memory. What is beyond x is zero.
template <class Format>
__m256 read_along(const Operand& x, Size line, Size word) {
  const Size k = word * Format::PER_WORD;
  const float* from = x.data + line * x.stride + k;
  if (k % 16 == 0) __builtin_prefetch(from + 16 * x.stride, 0, 2);
  return Format::along(from, line < x.lines ? first_lanes(x.depth - k) : 0);
}

// To [line][word], from lines that lie along memory.
template <class Format>
void pack_lines(const Operand x, float* to) {
  const Size room = x.room<Format>();
  for (Size line = 0; line < x.lines; line++)
    for (Size word = 0; word < room; word += 8)
      _mm256_storeu_ps(to + line * room + word, read_along<Format>(x, line, word));
}

// To [panel][word][line], with WIDTH lines in a panel, from lines that lie along memory.
template <class Format>
void pack_transposing(const Operand x, float* to) {
  const Size room = x.room<Format>();
  for (Size first = 0; first < x.lines; first += 16)
    for (Size word = 0; word < room; word += 8)
      for (const Size line : {first, first + 8}) {
        __m256 square[8];
        for (Size i = 0; i < 8; i++) square[i] = read_along<Format>(x, line + i, word);
        transpose(square);
        float* corner = to + (line / WIDTH * room + word) * WIDTH + line % WIDTH;
        for (Size i = 0; i < 8; i++) _mm256_storeu_ps(corner + i * WIDTH, square[i]);
      }
}

// To [panel][word][line], with PANEL lines in a panel, from lines that lie across memory.
template <class Format, Size PANEL>
void pack_across(const Operand x, float* to) {
  constexpr Size STEP = std::min<Size>(PANEL, 16);
  const Size room = x.room<Format>();
  for (Size word = 0; word < room; word += 8)
    for (Size line = 0; line < x.lines; line += STEP) {
      const __mmask16 present = first_lanes(std::min(STEP, x.lines - line));
      const auto load = [&](Size k) {
        const float* from = x.data + k * x.stride + line;
        __builtin_prefetch(from + 16 * x.stride, 0, 2);
        return _mm512_maskz_loadu_ps(k < x.depth ? present : 0, from);
      };
      float* corner = to + (line / PANEL * room + word) * PANEL + line % PANEL;
      for (Size i = 0; i < 8; i++)
        _mm512_mask_storeu_ps(corner + i * PANEL, first_lanes(STEP), Format::across(load, word + i));
    }
}

// Rows of a, as words: that of a row is at data[row * stride + word * step], within a panel of ROWS rows.
struct Rows {
  const float* data;
  Size panel_stride, stride, step;

  Rows from(Size row) const { return {data + row / ROWS * panel_stride, panel_stride, stride, step}; }
};

// Where sums go, and what they start from: c itself, a bias with a stride of 0, or null.
struct Result {
  float* c;
  Size stride;
  const float* start;
  Size start_stride;

  Result at(Size row, Size column) const {
    return {c + row * stride + column, stride, start ? start + row * start_stride + column : nullptr, start_stride};
  }
};

// One tile, from rows of words and a packed panel.
template <class Format, Size USED = VECTORS>
__attribute__((noinline)) void multiply_tile(const Rows& a, const float* b, Size words, Size rows, Size columns,
                                             const Result& to) {
  if constexpr (USED > 1)
    if (columns <= 16 * (USED - 1)) return multiply_tile<Format, USED - 1>(a, b, words, rows, columns, to);
  __m512 sums[ROWS][USED] = {};
  const float *row[ROWS], *next = a.data + a.panel_stride;
#pragma GCC unroll 8
  for (Size r = 0; r < ROWS; r++) {
    row[r] = a.data + std::min(r, rows - 1) * a.stride;
    for (Size v = 0; v < USED; v++) __builtin_prefetch(to.c + r * to.stride + 16 * v, 1, 2);
  }
#pragma GCC unroll 2
  for (Size at = 0, step = a.step, end = words * step; at < end; at += step, b += WIDTH) {
    __builtin_prefetch(next + at, 0, 2);
    __m512 right[USED];
#pragma GCC unroll 8
    for (Size v = 0; v < USED; v++) right[v] = _mm512_loadu_ps(b + 16 * v);
#pragma GCC unroll 8
    for (Size r = 0; r < ROWS; r++) {
      const __m512 left = _mm512_set1_ps(row[r][at]);
#pragma GCC unroll 8
      for (Size v = 0; v < USED; v++) sums[r][v] = Format::add_product(sums[r][v], left, right[v]);
    }
  }
  const __mmask16 last = 0xFFFF >> (16 * USED - columns);
  const auto [c, stride, start, start_stride] = to;
#pragma GCC unroll 8
  for (Size r = 0; r < ROWS; r++) {
    if (r == rows) break;
#pragma GCC unroll 8
    for (Size v = 0; v < USED; v++) {
      const __mmask16 present = v + 1 < USED ? 0xFFFF : last;
      __m512 sum = sums[r][v];
      if (start) sum += _mm512_maskz_loadu_ps(present, start + r * start_stride + 16 * v);
      _mm512_mask_storeu_ps(c + r * stride + 16 * v, present, sum);
    }
  }
}

// Rows of words times a block of b, which is packed here. `later` is a block that some thread will need soon.
template <class Format>
void multiply_block(const Rows& a, Size rows, const Operand& b, const Operand& later, const Result& to) {
  const Size room = b.room<Format>(), panels = divide_up(b.lines, WIDTH);
  thread_local std::vector<float> memory;
  memory.resize(std::max<size_t>(memory.size(), panels * WIDTH * room + 16));
  float* packed = memory.data() + (-reinterpret_cast<uintptr_t>(memory.data()) & 63) / sizeof(float);
  (b.along ? pack_transposing<Format> : pack_across<Format, WIDTH>)(b, packed);
  Prefetcher prefetcher(later, panels * divide_up(rows, ROWS));
  for (Size row = 0; row < rows; row += ROWS)
    for (Size column = 0; column < b.lines; column += WIDTH) {
      prefetcher.next();
      multiply_tile<Format>(a.from(row), packed + column * room, b.words<Format>(),
                            std::min(ROWS, rows - row), std::min(WIDTH, b.lines - column), to.at(row, column));
    }
}

// For a part of a that is small enough to pack at once, into `packed` unless that is null.
// b begins at the part's depth, and goes on to the end.
template <class Format>
void multiply_part(const Operand& a, const Operand& b, const Result& to, float* packed) {
  const Size room = a.room<Format>(), band = a.along ? 48 : 192, threads = thread_count();
  if (packed)
    parallel(divide_up(a.lines, band), [&](Size task) {
      const auto pack = a.along ? pack_lines<Format> : pack_across<Format, ROWS>;
      pack(a.part(task * band, band, 0, a.depth), packed + task * band * room);
    });
  const Size stride = packed ? room : a.stride;
  const Rows rows{packed ? packed : a.data, ROWS * stride, a.along ? stride : 1, a.along ? 1 : ROWS};

  // A task is a block of b's columns. Only if they do not divide among the threads are a's rows divided too.
  const Size panels = divide_up(b.lines, WIDTH);
  const Size blocks = std::min(panels, round_up(divide_up(panels, BLOCK_WORDS / room / WIDTH), threads));
  const Size height = round_up(divide_up(a.lines, threads / std::gcd(blocks, threads)), 8 * ROWS);
  const auto edge = [&](Size block) { return panels * block / blocks * WIDTH; };
  const auto block_of = [&](Size index) {  // After the last block come those of the next part.
    const Size block = index % blocks;
    return b.part(edge(block), edge(block + 1) - edge(block), std::min(b.depth, index / blocks * a.depth), a.depth);
  };
  parallel(blocks * divide_up(a.lines, height), [&](Size task) {
    const Size top = task / blocks * height, block = task % blocks;
    multiply_block<Format>(rows.from(top), std::min(height, a.lines - top),
                           block_of(block), block_of(block + threads), to.at(top, edge(block)));
  });
}

template <class Format>
void multiply_all(Size m, Size n, Size k, View a, View b, float* c, bool add, const float* bias) {
  const Operand left{a.data, a.stride, !a.transposed, m, k}, right{b.data, b.stride, b.transposed, n, k};
  const Size depth = even_step(k, MAX_WORDS * Format::PER_WORD, 16), height = even_step(m, MAX_ROWS, 8 * ROWS);
  const bool packs = Format::PER_WORD > 1 || a.transposed;
  const Scratch packed(packs ? height * depth / Format::PER_WORD : 0);
  for (Size top = 0; top < m; top += height)
    for (Size first = 0; first < k; first += depth) {
      const Result to = add || first ? Result{c, n, c, n} : Result{c, n, bias, 0};
      multiply_part<Format>(left.part(top, height, first, depth), right.part(0, n, first, k), to.at(top, 0),
                            packs ? packed.data : nullptr);
    }
}

// On the calling thread. a is read where it lies.
void multiply_alone(Size m, Size n, Size k, View a, View b, float* c, Size stride, bool add) {
  const Operand left{a.data, a.stride, !a.transposed, m, k}, right{b.data, b.stride, b.transposed, n, k};
  const Size row_stride = left.along ? a.stride : 1, depth = even_step(k, MAX_WORDS, 16);
  const Size width = BLOCK_WORDS / depth / WIDTH * WIDTH;
  for (Size first = 0; first < k; first += depth)
    for (Size column = 0; column < n; column += width) {
      const Rows rows{left.part(0, m, first, depth).data, ROWS * row_stride, row_stride, left.along ? 1 : a.stride};
      const Result to{c, stride, add || first ? c : nullptr, stride};
      multiply_block<Float32>(rows, m, right.part(column, width, first, depth), {}, to.at(0, column));
    }
}

}  // namespace

const SerialProduct multiply_alone_with_avx512 = multiply_alone;
const Product multiply_with_avx512 = multiply_all<Float32>;
#if defined(__AVX512BF16__)
const Product multiply_in_bfloat16 = multiply_all<Bfloat16>;
#else
const Product multiply_in_bfloat16 = nullptr;
#endif

#else

const SerialProduct multiply_alone_with_avx512 = nullptr;
const Product multiply_with_avx512 = nullptr, multiply_in_bfloat16 = nullptr;

#endif
