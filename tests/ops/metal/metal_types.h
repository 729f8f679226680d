// Metal's scalars and vectors.
#pragma once

#ifndef __OPENCL_CPP_VERSION__
#include "runtime.h"
#endif

typedef unsigned char uchar, uint8_t;
typedef unsigned short ushort, uint16_t;
typedef unsigned int uint, uint32_t;
typedef unsigned long ulong, uint64_t, size_t;
typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long int64_t, ptrdiff_t;

template <typename To, typename From>
To as_type(From value) {
  static_assert(sizeof(To) == sizeof(From), "as_type needs types of one size");
  To result{};
#ifndef __OPENCL_CPP_VERSION__
  __builtin_memcpy(&result, &value, sizeof result);
#endif
  return result;
}

#ifdef __OPENCL_CPP_VERSION__
// Built-in types can be in any address space. It is left to g++ to refuse their conversions.
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
typedef half float16_t;
typedef _Float16 bfloat16_t;
#else
// Both are stored as on the GPU and round to nearest even. They only hold values: neither has arithmetic, or converts
// without being told to. That is stricter than Metal, and keeps every rounding visible in the kernel's text.
struct bfloat16_t {
  ushort bits;
  bfloat16_t() = default;
  explicit bfloat16_t(float value) {
    const uint word = __builtin_bit_cast(uint, value);
    bits = value != value ? 0x7fc0 : (word + 0x7fff + (word >> 16 & 1)) >> 16;
  }
  explicit operator float() const { return __builtin_bit_cast(float, uint(bits) << 16); }
};

struct float16_t {
  ushort bits;
  float16_t() = default;
  explicit float16_t(float value) : bits(emulator::to_half(value)) {}
  explicit operator float() const { return emulator::from_half(bits); }
};
typedef float16_t half;
#endif
typedef bfloat16_t bfloat;

namespace emulator {
// Keeps an argument out of template deduction, so that it is converted.
template <typename T>
struct Same {
  typedef T type;
};

// Argument-dependent lookup would offer a kernel any function that stood beside these.
namespace storage {
template <typename T, int N>
struct Components {
  T x;
};
template <typename T>
struct alignas(2 * sizeof(T)) Components<T, 2> {
  T x, y;
};
template <typename T>
struct alignas(4 * sizeof(T)) Components<T, 3> {
  T x, y, z;
};
template <typename T>
struct alignas(4 * sizeof(T)) Components<T, 4> {
  T x, y, z, w;
};
}  // namespace storage
}  // namespace emulator

namespace metal {
template <typename T, int N>
struct vec : emulator::storage::Components<T, N> {
  static_assert(N >= 1 && N <= 4, "a vector has at most four components");
  typedef emulator::storage::Components<T, N> Base;

  vec() = default;
  vec(T all) {
    for (int i = 0; i < N; i++) (*this)[i] = all;
  }
  constexpr vec(T x, T y) : Base{x, y} { static_assert(N == 2, "wrong number of components"); }
  constexpr vec(T x, T y, T z) : Base{x, y, z} { static_assert(N == 3, "wrong number of components"); }
  constexpr vec(T x, T y, T z, T w) : Base{x, y, z, w} { static_assert(N == 4, "wrong number of components"); }
  template <typename U>
  explicit vec(vec<U, N> other) {
    for (int i = 0; i < N; i++) (*this)[i] = T(other[i]);
  }

#ifdef __OPENCL_CPP_VERSION__
  // An unmarked member function takes every address space but constant.
  vec(const vec&) = default;
  vec(const __constant vec&);
  T& operator[](int);
  const T& operator[](int) const;
  T operator[](int) const __constant;
#else
  T& operator[](int i) { return (&this->x)[checked(i)]; }
  const T& operator[](int i) const { return (&this->x)[checked(i)]; }

 private:
  static int checked(int i) {
    if (i < 0 || i >= N) emulator::fail("a vector's index is out of bounds");
    return i;
  }
#endif
};

#define VECTOR_TYPES(T)   \
  typedef vec<T, 2> T##2; \
  typedef vec<T, 3> T##3; \
  typedef vec<T, 4> T##4;
VECTOR_TYPES(bool)
VECTOR_TYPES(short)
VECTOR_TYPES(ushort)
VECTOR_TYPES(int)
VECTOR_TYPES(uint)
VECTOR_TYPES(long)
VECTOR_TYPES(ulong)
VECTOR_TYPES(half)
VECTOR_TYPES(bfloat)
VECTOR_TYPES(float)

// The body of a function that returns a vec<Result, N> with `expression` as component i.
#define FOR_COMPONENTS(Result, expression)                \
  {                                                       \
    vec<Result, N> result;                                \
    for (int i = 0; i < N; i++) result[i] = (expression); \
    return result;                                        \
  }
#define SCALAR typename emulator::Same<T>::type

// Two vectors must be of one type. A scalar is converted.
#define VECTOR_OPERATOR(Result, op)                                                         \
  template <typename T, int N>                                                              \
  vec<Result, N> operator op(vec<T, N> a, vec<T, N> b) FOR_COMPONENTS(Result, a[i] op b[i]) \
  template <typename T, int N>                                                              \
  vec<Result, N> operator op(vec<T, N> a, SCALAR b) FOR_COMPONENTS(Result, a[i] op b)       \
  template <typename T, int N>                                                              \
  vec<Result, N> operator op(SCALAR a, vec<T, N> b) FOR_COMPONENTS(Result, a op b[i])
#define VECTOR_ARITHMETIC(op)                        \
  VECTOR_OPERATOR(T, op)                             \
  template <typename T, int N, typename Other>       \
  vec<T, N>& operator op##=(vec<T, N>& a, Other b) { \
    return a = a op b;                               \
  }
VECTOR_ARITHMETIC(+)
VECTOR_ARITHMETIC(-)
VECTOR_ARITHMETIC(*)
VECTOR_ARITHMETIC(/)
VECTOR_ARITHMETIC(%)
VECTOR_ARITHMETIC(&)
VECTOR_ARITHMETIC(|)
VECTOR_ARITHMETIC(^)
VECTOR_ARITHMETIC(<<)
VECTOR_ARITHMETIC(>>)
VECTOR_OPERATOR(bool, ==)
VECTOR_OPERATOR(bool, !=)
VECTOR_OPERATOR(bool, <)
VECTOR_OPERATOR(bool, <=)
VECTOR_OPERATOR(bool, >)
VECTOR_OPERATOR(bool, >=)
VECTOR_OPERATOR(bool, &&)
VECTOR_OPERATOR(bool, ||)

template <typename T, int N>
vec<T, N> operator-(vec<T, N> a) FOR_COMPONENTS(T, -a[i])
}  // namespace metal
