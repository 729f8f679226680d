// What passes between a kernel and the program that runs it (threadgroups.cpp, matrices.cpp).
#pragma once

namespace emulator {
constexpr int LANES = 32;

struct Triple {
  unsigned x, y, z;
};

// Named as the attributes that a kernel can ask for.
struct Position {
  Triple threads_per_grid, threadgroups_per_grid, threads_per_threadgroup;
  Triple thread_position_in_grid, threadgroup_position_in_grid, thread_position_in_threadgroup;
  unsigned threads_per_simdgroup, simdgroups_per_threadgroup;
  unsigned thread_index_in_threadgroup, simdgroup_index_in_threadgroup, thread_index_in_simdgroup;
};

// Written for each kernel by translation.py.
void run_thread(void** buffers, const Position& position);

[[noreturn]] void fail(const char* message);

// The memory of the kernel's threadgroup variable with this number.
void* threadgroup_memory(int variable, unsigned bytes);

// Waits for all the threads of the threadgroup.
void barrier();

// Waits for all the lanes of the SIMD group. Then `operation` is called once, with the operands of every lane.
typedef void (*Operation)(void** operands);
void simd_operation(void* operands, Operation operation);

// One lane's elements of three 8 x 8 matrices. multiply_matrices adds a times b to c.
struct MatrixOperands {
  float a[2], b[2], c[2];
};
void multiply_matrices(void** operands);

unsigned short to_half(float value);
float from_half(unsigned short bits);
}  // namespace emulator
