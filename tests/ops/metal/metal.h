// The part of the Metal Shading Language that our kernels use, as C++. A kernel that uses more does not build.
//
// g++ builds a kernel against this to run it (see threadgroups.cpp). With ADDRESS_SPACES defined, clang only
// type-checks it, with device, constant and threadgroup memory as distinct address spaces.
#pragma once

#include <float.h>
#include <stddef.h>
#include <stdint.h>

typedef unsigned int uint;
struct uint3 {
  uint x, y, z;
};

// Named as the attributes that a kernel can ask for.
struct Position {
  uint3 threadgroup_position_in_grid;
  uint3 thread_position_in_threadgroup;
  uint simdgroup_index_in_threadgroup;
  uint thread_index_in_simdgroup;
};

namespace emulator {
// Both wait for the other threads, which must all arrive from the same line.
void barrier(int line);
const void* exchange(const void* word, int line);  // the 32 words that the lanes of this SIMD group gave

// Written for each kernel by emulator.py.
void run_thread(void** buffers, const Position& position);

template <typename T, typename Merge>
T reduce(T value, int line, Merge merge) {
  static_assert(sizeof(T) == 4, "only 32-bit values are exchanged");
  T lanes[32];
  __builtin_memcpy(lanes, exchange(&value, line), sizeof lanes);
  for (int step = 16; step > 0; step /= 2) {
    for (int lane = 0; lane < step; lane++) lanes[lane] = merge(lanes[lane], lanes[lane + step]);
  }
  return lanes[0];
}
}  // namespace emulator

#ifdef ADDRESS_SPACES
// clang calls no member function on an object in another address space, so plain floats stand in.
typedef float float16_t;
typedef float bfloat16_t;
#else
// Both are stored as on the GPU and round to nearest even. Neither converts without being told to.
struct bfloat16_t {
  uint16_t bits;
  explicit bfloat16_t(float value) {
    uint32_t word;
    __builtin_memcpy(&word, &value, 4);
    bits = value != value ? 0x7fc0 : (word + 0x7fff + (word >> 16 & 1)) >> 16;
  }
  explicit operator float() const {
    uint32_t word = uint32_t(bits) << 16;
    float value;
    __builtin_memcpy(&value, &word, 4);
    return value;
  }
};

struct float16_t {
  uint16_t bits;
  explicit float16_t(float value);
  explicit operator float() const;
};
#endif

namespace metal {
enum class mem_flags { mem_threadgroup };

inline void threadgroup_barrier(mem_flags, int line = __builtin_LINE()) { emulator::barrier(line); }

inline float simd_sum(float value, int line = __builtin_LINE()) {
  return emulator::reduce(value, line, [](float a, float b) { return a + b; });
}
inline float simd_max(float value, int line = __builtin_LINE()) {
  return emulator::reduce(value, line, [](float a, float b) { return __builtin_fmaxf(a, b); });
}
inline int simd_min(int value, int line = __builtin_LINE()) {
  return emulator::reduce(value, line, [](int a, int b) { return a < b ? a : b; });
}

inline bool isnan(float value) { return __builtin_isnan(value); }
inline bool isfinite(float value) { return __builtin_isfinite(value); }

namespace fast {
// As poor as the GPU's may be: the product is rounded before the power is taken, and a NaN is lost.
inline float exp(float value) { return value != value ? 0.0f : __builtin_exp2f(value * 1.44269504f); }
}  // namespace fast

namespace precise {
inline float log(float value) { return __builtin_logf(value); }
}  // namespace precise
}  // namespace metal

#ifdef KERNEL
using namespace metal;

#define NAN __builtin_nanf("")
// Metal's keywords cannot name a variable, and it has no double.
#define kernel
#define thread
#define half float16_t
#pragma GCC poison double vertex fragment

#ifdef ADDRESS_SPACES
#define device __attribute__((address_space(1)))
#define constant __attribute__((address_space(2)))
#define threadgroup static __attribute__((address_space(3)))
#else
#define device
#define constant
// All fibers share one real thread. Nothing else is thread-local, so the emulator can find this memory and poison it.
#define threadgroup static thread_local
#endif
#endif
