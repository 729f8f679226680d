// Vectors of the processor's own width, and the innermost loop of a product, for kernels that tile their own work.
#pragma once

#include <type_traits>
#include <utility>

#include "kernel.h"
#include "math.h"

namespace {

// A tile of sums is TILE_ROWS by TILE_VECTORS vectors, which leaves just enough registers for the operands.
#if defined(__AVX512F__)
constexpr int LANES = 16, TILE_VECTORS = 4;
#elif defined(__AVX__)
constexpr int LANES = 8, TILE_VECTORS = 2;
#elif defined(__aarch64__)
constexpr int LANES = 4, TILE_VECTORS = 4;
#else
constexpr int LANES = 4, TILE_VECTORS = 2;
#endif
constexpr int TILE_ROWS = 6, TILE_COLUMNS = LANES * TILE_VECTORS;

using Floats = float __attribute__((vector_size(4 * LANES), may_alias));
using Integers = int32_t __attribute__((vector_size(4 * LANES), may_alias));

#define UNROLLED _Pragma("GCC unroll 16")

INLINE Floats load(const void* from) {
  Floats values;
  std::memcpy(&values, from, sizeof values);
  return values;
}

INLINE void store(void* to, Floats values) { std::memcpy(to, &values, sizeof values); }

// The first `count` lanes. The others are zero, or are not written.
INLINE Floats load(const void* from, Size count) {
  if (count >= LANES) return load(from);
  Floats values{};
  if (count > 0) std::memcpy(&values, from, 4 * count);
  return values;
}

INLINE void store(void* to, Floats values, Size count) {
  if (count >= LANES) return store(to, values);
  const Floats copy = values;  // Only the copy needs an address, so `values` can stay in a register.
  if (count > 0) std::memcpy(to, &copy, 4 * count);
}

// Lane i of the result is lane source(i) of a and b side by side.
template <int source(int), int... LANE>
INLINE Floats shuffle(Floats a, Floats b, std::integer_sequence<int, LANE...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, source(LANE)...);
#else
  return __builtin_shuffle(a, b, Integers{source(LANE)...});
#endif
}

// Runs of RUN lanes from two vectors in turn: their even runs, or their odd ones.
template <int RUN, bool ODD>
constexpr int alternating(int lane) {
  return (lane & RUN ? LANES + lane - RUN : lane) + (ODD ? RUN : 0);
}

template <int RUN, bool ODD>
INLINE Floats runs(Floats a, Floats b) {
  return shuffle<alternating<RUN, ODD>>(a, b, std::make_integer_sequence<int, LANES>{});
}

template <int RUN = LANES / 2>
INLINE void transpose(Floats (&square)[LANES]) {
  UNROLLED for (int i = 0; i < LANES; i++) {
    if (i & RUN) continue;
    const Floats a = square[i], b = square[i + RUN];
    square[i] = runs<RUN, false>(a, b);
    square[i + RUN] = runs<RUN, true>(a, b);
  }
  if constexpr (RUN > 1) transpose<RUN / 2>(square);
}

// Lane i of the result is all the lanes of square[i], combined. It overwrites the square.
template <int RUN = LANES / 2, class Combine>
INLINE Floats reduce_each(Floats (&square)[LANES], Combine combine) {
  UNROLLED for (int i = 0; i < RUN; i++)
    square[i] = combine(runs<RUN, false>(square[i], square[i + RUN]), runs<RUN, true>(square[i], square[i + RUN]));
  if constexpr (RUN > 1) return reduce_each<RUN / 2>(square, combine);
  return square[0];
}

// Column j of a matrix of up to LANES rows becomes the vector to[j * step]. Elements are any 32 bits.
// between() is called once for each LANES columns.
template <class Between>
INLINE void columns_to_vectors(const float* from, Size stride, Size rows, Size columns, Floats* to, Size step,
                               Between between) {
  Floats square[LANES];
  Size column = 0;
  for (; rows >= LANES && column + LANES <= columns; column += LANES) {
    UNROLLED for (int i = 0; i < LANES; i++) square[i] = load(from + i * stride + column);
    transpose(square);
    UNROLLED for (int i = 0; i < LANES; i++) to[(column + i) * step] = square[i];
    between();
  }
  for (; column < columns; column += LANES) {
    Floats part[LANES] = {};
    for (Size i = 0; i < std::min<Size>(rows, LANES); i++) part[i] = load(from + i * stride + column, columns - column);
    transpose(part);
    for (Size i = 0; i < std::min<Size>(columns - column, LANES); i++) to[(column + i) * step] = part[i];
  }
}

// Memory that will be read soon. Each call of next() asks for one more cache line of it.
struct Ahead {
  const char* line = nullptr;
  Size step = 0;

  void next() {
    __builtin_prefetch(line, 0, 2);
    line += step;
  }
};

// sums[i] += a[i * stride + k * step] * b[k], for each k below depth, in that order. b[k] is VECTORS vectors.
template <int ROWS, int VECTORS, class Between>
INLINE void add_products(Floats (&sums)[ROWS][VECTORS], const float* a, Size stride, Size step, const Floats* b,
                         Size depth, Between between) {
  _Pragma("GCC unroll 2") for (Size k = 0; k < depth; k++, a += step, b += VECTORS) {
    between();
    UNROLLED for (int i = 0; i < ROWS; i++) {
      const float factor = a[i * stride];
      UNROLLED for (int v = 0; v < VECTORS; v++) sums[i][v] += factor * b[v];
    }
  }
}

// Calls visit with min(count, MOST) as a constant, so that its loops unroll.
template <int MOST, class Visit>
INLINE void with_constant(Size count, Visit visit) {
  if (count >= MOST) return visit(std::integral_constant<int, MOST>{});
  if constexpr (MOST > 1) with_constant<MOST - 1>(count, visit);
}

// At least `count` vectors that belong to this thread, until its next call.
inline Floats* thread_vectors(Size count) {
  struct alignas(64) Line {
    char bytes[64];
  };
  thread_local std::vector<Line> lines;
  lines.resize(std::max<size_t>(lines.size(), count * sizeof(Floats) / sizeof(Line) + 1));
  return reinterpret_cast<Floats*>(lines.data());
}

}  // namespace
