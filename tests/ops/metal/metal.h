// The part of the Metal Shading Language that our kernels use, as C++. A kernel that uses more does not build.
//
// g++ builds a kernel against this to run it (see threadgroups.cpp). With ADDRESS_SPACES defined, clang only
// type-checks it, with device, constant and threadgroup memory as distinct address spaces.
#pragma once

#include "metal_types.h"
#include "metal_math.h"
#include "metal_simd.h"

using namespace metal;

#define METAL_FUNC inline
// Metal's keywords cannot name a variable, and it has no double.
#define kernel
#define thread
#pragma GCC poison double vertex fragment

#ifdef ADDRESS_SPACES
#define device __attribute__((address_space(1)))
#define constant __attribute__((address_space(2)))
#define threadgroup static __attribute__((address_space(3)))
#else
// translation.py has replaced the declarations of threadgroup variables, so only pointers and references are left.
#define device
#define constant
#define threadgroup
#endif
