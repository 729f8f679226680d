// The part of the Metal Shading Language that our kernels use, as C++. A kernel that uses more does not build.
//
// g++ builds a kernel against this to run it (see threadgroups.cpp). clang only type-checks it, as C++ for OpenCL,
// which has address spaces like Metal's (see checks.py).
#pragma once

#include "metal_types.h"
#include "metal_math.h"
#include "metal_simd.h"

using namespace metal;

#define METAL_FUNC inline
// Metal's keywords cannot name a variable, and it has no double.
#define kernel
#pragma GCC poison double vertex fragment

#ifdef __OPENCL_CPP_VERSION__
#define thread __private
#define device __global
#define threadgroup __local
// These are keywords in OpenCL, and free names in Metal.
#define global global_
#define local local_
#define generic generic_
#define pipe pipe_
#else
// translation.py has replaced the declarations of threadgroup variables, so only pointers and references are left.
#define thread
#define device
#define constant
#define threadgroup
#endif
