// Conversions between float and IEEE half precision. Not every g++ has a type for it.
#include "runtime.h"

unsigned short emulator::to_half(float value) {
  const unsigned short sign = __builtin_signbit(value) ? 0x8000 : 0;
  const float size = __builtin_fabsf(value);
  if (value != value) return sign | 0x7e00;
  if (size >= 65520.0f) return sign | 0x7c00;
  // A significand that rounds up to 2 carries into the exponent by itself.
  const int exponent = size < 0x1p-14f ? -14 : __builtin_ilogbf(size);
  return sign | (((exponent + 14) << 10) + int(__builtin_nearbyintf(__builtin_ldexpf(size, 10 - exponent))));
}

float emulator::from_half(unsigned short bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const float size = exponent == 31  ? (fraction ? __builtin_nanf("") : __builtin_inff())
                     : exponent == 0 ? fraction * 0x1p-24f
                                     : (1024 + fraction) * 0x1p-25f * (1 << exponent);
  return bits & 0x8000 ? -size : size;
}
