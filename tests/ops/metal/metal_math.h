// Metal's constants and mathematical functions, and the Limits that MLX puts before every kernel.
#pragma once

#include "metal_types.h"

#define NAN __builtin_nanf("")
#define INFINITY __builtin_inff()
#define FLT_MAX 0x1.fffffep127f
#define FLT_MIN 0x1p-126f
#define INT_MAX 2147483647
#define UINT_MAX 4294967295u
#define M_LOG2E_F 1.44269504089f
#define M_LN2_F 0.69314718056f
#define M_SQRT1_2_F 0.70710678119f
#define M_2_SQRTPI_F 1.12837916710f

template <typename T>
struct Limits;
template <>
struct Limits<float> {
#ifdef __OPENCL_CPP_VERSION__
  __constant
#endif
  static constexpr float max = INFINITY, min = -INFINITY, finite_max = FLT_MAX, finite_min = -FLT_MAX;
};

namespace metal {
// One overload for each type, as in Metal, so that a call with mixed types is ambiguous.
#define INTEGER_FUNCTIONS(T)                                            \
  inline T min(T a, T b) { return a < b ? a : b; }                      \
  inline T max(T a, T b) { return a < b ? b : a; }                      \
  inline T abs(T a) { return a >= 0 ? a : -a; }                         \
  inline T clamp(T a, T low, T high) { return min(max(a, low), high); } \
  inline T select(T no, T yes, bool choice) { return choice ? yes : no; }
INTEGER_FUNCTIONS(short)
INTEGER_FUNCTIONS(int)
INTEGER_FUNCTIONS(long)
INTEGER_FUNCTIONS(ushort)
INTEGER_FUNCTIONS(uint)
INTEGER_FUNCTIONS(ulong)

inline float min(float a, float b) { return __builtin_fminf(a, b); }
inline float max(float a, float b) { return __builtin_fmaxf(a, b); }
inline float clamp(float a, float low, float high) { return min(max(a, low), high); }
inline float select(float no, float yes, bool choice) { return choice ? yes : no; }
inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float copysign(float size, float sign) { return __builtin_copysignf(size, sign); }
inline bool isnan(float a) { return __builtin_isnan(a); }
inline bool isinf(float a) { return __builtin_isinf(a); }
inline bool isfinite(float a) { return __builtin_isfinite(a); }

template <typename T, int N>
vec<T, N> min(vec<T, N> a, typename emulator::Same<vec<T, N>>::type b) FOR_COMPONENTS(T, min(a[i], b[i]))
template <typename T, int N>
vec<T, N> max(vec<T, N> a, typename emulator::Same<vec<T, N>>::type b) FOR_COMPONENTS(T, max(a[i], b[i]))
template <typename T, int N, typename Bound>
vec<T, N> clamp(vec<T, N> a, Bound low, Bound high) {
  return min(max(a, low), high);
}
template <typename T, int N>
vec<T, N> select(vec<T, N> no, vec<T, N> yes, vec<bool, N> choice) FOR_COMPONENTS(T, choice[i] ? yes[i] : no[i])
template <int N>
vec<float, N> fma(vec<float, N> a, vec<float, N> b, vec<float, N> c) FOR_COMPONENTS(float, fma(a[i], b[i], c[i]))

template <int N>
float dot(vec<float, N> a, vec<float, N> b) {
  float sum = 0.0f;
  for (int i = 0; i < N; i++) sum += a[i] * b[i];
  return sum;
}

// A function of a float named a, and the same for each component of a vector.
#define FLOAT_FUNCTION(name, expression)            \
  inline float name(float a) { return expression; } \
  template <int N>                                  \
  vec<float, N> name(vec<float, N> a) FOR_COMPONENTS(float, name(a[i]))
FLOAT_FUNCTION(abs, __builtin_fabsf(a))
FLOAT_FUNCTION(fabs, __builtin_fabsf(a))
FLOAT_FUNCTION(floor, __builtin_floorf(a))

namespace precise {
FLOAT_FUNCTION(exp, __builtin_expf(a))
FLOAT_FUNCTION(exp2, __builtin_exp2f(a))
FLOAT_FUNCTION(log, __builtin_logf(a))
FLOAT_FUNCTION(log2, __builtin_log2f(a))
FLOAT_FUNCTION(sqrt, __builtin_sqrtf(a))
FLOAT_FUNCTION(rsqrt, 1.0f / __builtin_sqrtf(a))
FLOAT_FUNCTION(tanh, __builtin_tanhf(a))
FLOAT_FUNCTION(sin, __builtin_sinf(a))
FLOAT_FUNCTION(cos, __builtin_cosf(a))
}  // namespace precise

namespace fast {
// As poor as the GPU's may be: the product is rounded before the power is taken, and a NaN is lost.
FLOAT_FUNCTION(exp2, a != a ? 0.0f : __builtin_exp2f(a))
FLOAT_FUNCTION(exp, exp2(a * M_LOG2E_F))
FLOAT_FUNCTION(log2, __builtin_log2f(a))
}  // namespace fast
}  // namespace metal
