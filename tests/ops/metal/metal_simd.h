// Metal's barriers, and its operations on a whole SIMD group.
#pragma once

#include "metal_math.h"

namespace emulator {
enum Merge { SUM, MAX, MIN };

#ifdef __OPENCL_CPP_VERSION__
template <typename T, Merge merge>
T reduce(T value);
template <typename T, bool relative>
T shuffle(T value, ushort lane);
metal::float2 multiply_add(metal::float2 a, metal::float2 b, metal::float2 c);
void barrier();
void simd_barrier();
#else
template <typename T, Merge merge>
void reduce_lanes(void** operands) {
  T values[LANES];
  for (int lane = 0; lane < LANES; lane++) values[lane] = *static_cast<T*>(operands[lane]);
  for (int step = LANES / 2; step > 0; step /= 2) {
    for (int lane = 0; lane < step; lane++) {
      const T a = values[lane], b = values[lane + step];
      values[lane] = merge == SUM ? T(a + b) : merge == MAX ? metal::max(a, b) : metal::min(a, b);
    }
  }
  for (int lane = 0; lane < LANES; lane++) *static_cast<T*>(operands[lane]) = values[0];
}

template <typename T, Merge merge>
T reduce(T value) {
  simd_operation(&value, reduce_lanes<T, merge>);
  return value;
}

template <typename T>
struct Shuffle {
  T given, taken;
  int lane;  // the lane to take from or, if `relative`, the bits in which it differs from this one
};

template <typename T, bool relative>
void shuffle_lanes(void** operands) {
  for (int lane = 0; lane < LANES; lane++) {
    auto& own = *static_cast<Shuffle<T>*>(operands[lane]);
    if (own.lane >= LANES) fail("a shuffle names a lane that does not exist");
    if (relative && own.lane != static_cast<Shuffle<T>*>(operands[0])->lane) fail("the lanes give different masks");
    own.taken = static_cast<Shuffle<T>*>(operands[relative ? lane ^ own.lane : own.lane])->given;
  }
}

template <typename T, bool relative>
T shuffle(T value, ushort lane) {
  Shuffle<T> operands{value, value, lane};
  simd_operation(&operands, shuffle_lanes<T, relative>);
  return operands.taken;
}

inline metal::float2 multiply_add(metal::float2 a, metal::float2 b, metal::float2 c) {
  MatrixOperands operands{{a.x, a.y}, {b.x, b.y}, {c.x, c.y}};
  simd_operation(&operands, multiply_matrices);
  return {operands.c[0], operands.c[1]};
}

inline void simd_barrier() {
  simd_operation(nullptr, [](void**) {});
}
#endif

// Metal's SIMD functions take no bool, bfloat or 64-bit integer.
template <typename T>
struct Exchanged {
  static_assert(sizeof(T) == 4 || (sizeof(T) == 2 && !__is_class(T)), "a SIMD function cannot take this type");
  typedef T type;
};
template <typename T, int N>
struct Exchanged<metal::vec<T, N>> {
  typedef metal::vec<typename Exchanged<T>::type, N> type;
};

// What thread_elements() gives. As in Metal, it is not a vector of two, and must be indexed or reinterpreted.
template <typename T>
struct ThreadElements {
  metal::vec<T, 2> held;
  T& operator[](int i) { return held[i]; }
  const T& operator[](int i) const { return held[i]; }
};
}  // namespace emulator

namespace metal {
enum class mem_flags { mem_none, mem_device, mem_threadgroup };

inline void threadgroup_barrier(mem_flags) { emulator::barrier(); }
inline void simdgroup_barrier(mem_flags) { emulator::simd_barrier(); }

#define EXCHANGED typename emulator::Exchanged<T>::type
template <typename T>
EXCHANGED simd_sum(T value) {
  return emulator::reduce<T, emulator::SUM>(value);
}
template <typename T>
EXCHANGED simd_max(T value) {
  return emulator::reduce<T, emulator::MAX>(value);
}
template <typename T>
EXCHANGED simd_min(T value) {
  return emulator::reduce<T, emulator::MIN>(value);
}
template <typename T>
EXCHANGED simd_shuffle(T value, ushort lane) {
  return emulator::shuffle<T, false>(value, lane);
}
template <typename T>
EXCHANGED simd_shuffle_xor(T value, ushort mask) {
  return emulator::shuffle<T, true>(value, mask);
}
inline bool simd_any(bool value) { return simd_max(int(value)); }
inline bool simd_all(bool value) { return simd_min(int(value)); }

template <typename T, int Columns, int Rows = Columns>
class simdgroup_matrix {
  static_assert(Columns == 8 && Rows == 8, "a SIMD group's matrix is 8 x 8");
  emulator::ThreadElements<T> elements;

 public:
#ifdef __OPENCL_CPP_VERSION__
  __private emulator::ThreadElements<T>& thread_elements();
  const __private emulator::ThreadElements<T>& thread_elements() const;
#else
  emulator::ThreadElements<T>& thread_elements() { return elements; }
  const emulator::ThreadElements<T>& thread_elements() const { return elements; }
#endif
};
typedef simdgroup_matrix<float, 8, 8> simdgroup_float8x8;

template <typename T, int Columns, int Rows = Columns>
simdgroup_matrix<T, Columns, Rows> make_filled_simdgroup_matrix(T value) {
  simdgroup_matrix<T, Columns, Rows> matrix;
  matrix.thread_elements().held = value;
  return matrix;
}

// Sums are always float here: how the GPU rounds within a product of 16-bit matrices is not known.
template <typename T>
void simdgroup_multiply_accumulate(simdgroup_float8x8& d, simdgroup_matrix<T, 8, 8> a, simdgroup_matrix<T, 8, 8> b,
                                   simdgroup_float8x8 c) {
  const float2 left(a.thread_elements().held), right(b.thread_elements().held);
  d.thread_elements().held = emulator::multiply_add(left, right, c.thread_elements().held);
}
}  // namespace metal
