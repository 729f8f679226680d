// Runs a kernel on the CPU: one threadgroup at a time, each of its threads a fiber.
//
//     kernel THOROUGH GRID_X GRID_Y GRID_Z GROUP_X GROUP_Y GROUP_Z INPUTS BYTES...
//
// BYTES gives the size of every buffer. All are read from standard input, and those after the first INPUTS are written
// to standard output. If THOROUGH is 1, the grid is run in several thread orders, which must agree bit for bit, and
// threads that wait for each other must have come through the same calls. That needs a kernel built without
// optimisation.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include "runtime.h"

using namespace emulator;

namespace {
constexpr int MAX_THREADS = 1024, MAX_BUFFERS = 31, MAX_VARIABLES = 256, MAX_THREADGROUP_BYTES = 32768;
// Not a power of two, or the tops of all the stacks would compete for the same cache lines.
constexpr int STACK_BYTES = 256 * 1024 + 4096 + 320;
// The same as in emulator.py.
constexpr int POISON = 0x7b;

enum State { AT_BARRIER, AT_SIMD_OPERATION, DONE };
enum Order { FORWARD, BACKWARD, SHUFFLED, ORDERS };

// Why a thread has stopped.
struct Stop {
  State state;
  Operation operation;
  uintptr_t calls;  // a hash of the return addresses on its stack

  bool operator==(const Stop&) const = default;
};

struct Fiber {
  void* registers[5];  // as __builtin_setjmp saves them
  Fiber* next;         // runs when this one stops
  void* first_frame;
  Stop stop;
  Position position;
};

struct Variable {
  void* memory;
  unsigned bytes;
};

bool thorough;
Fiber scheduler, fibers[MAX_THREADS], *current = &scheduler;
alignas(64) char stacks[MAX_THREADS][STACK_BYTES];
void* operands[MAX_THREADS];
void* buffers[MAX_BUFFERS];
Variable variables[MAX_VARIABLES];
int variable_count, threadgroup_bytes;

// Unlike swapcontext, these two built-ins make no system call, and the address sanitizer does not intercept them.
// They must be in separate functions.
[[gnu::noipa]] void jump_to(Fiber* fiber) {
  current = fiber;
  __builtin_longjmp(fiber->registers, 1);
}

[[gnu::noipa]] void switch_to(Fiber* fiber) {
  if (!__builtin_setjmp(current->registers)) jump_to(fiber);
}

[[gnu::noipa]] uintptr_t hash_calls() {
  // On x86-64 and on AArch64, a frame starts with its caller's frame and the address to return to.
  uintptr_t hash = 0;
  for (void** frame = (void**)__builtin_frame_address(0); frame != current->first_frame; frame = (void**)frame[0]) {
    hash = hash * 1000003 + uintptr_t(__builtin_extract_return_addr(frame[1]));
  }
  return hash;
}

void stop(State state, Operation operation) {
  current->stop = {state, operation, thorough ? hash_calls() : 0};
  switch_to(current->next);
}

// A fiber is made once, and runs one thread of every threadgroup.
void fiber_main() {
  current->first_frame = __builtin_frame_address(0);
  switch_to(&scheduler);
  while (true) {
    run_thread(buffers, current->position);
    stop(DONE, nullptr);
  }
}

[[gnu::noipa]] void enter(ucontext_t* context) { setcontext(context); }

[[gnu::noipa]] void make_fiber(int thread) {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks[thread], 0, STACK_BYTES};
  makecontext(&context, fiber_main, 0);
  current = &fibers[thread];
  if (!__builtin_setjmp(scheduler.registers)) enter(&context);
}

unsigned smaller(unsigned a, unsigned b) { return a < b ? a : b; }
unsigned parts(unsigned whole, unsigned part) { return (whole + part - 1) / part; }
unsigned volume(Triple size) { return size.x * size.y * size.z; }
Triple place(unsigned index, Triple size) { return {index % size.x, index / size.x % size.y, index / size.x / size.y}; }

// Fills `sequence` with the numbers below `count`.
void arrange(int* sequence, int count, Order order) {
  for (int i = 0; i < count; i++) {
    const int other = order == SHUFFLED ? rand() % (i + 1) : i;
    sequence[i] = sequence[other];
    sequence[other] = order == BACKWARD ? count - 1 - i : i;
  }
}

bool stopped_together(int first, int count) {
  for (int i = first + 1; i < first + count; i++) {
    if (fibers[i].stop != fibers[first].stop) return false;
  }
  return true;
}

// Runs a SIMD group to its next barrier, so it gets as far ahead of the others as it can.
void run_simdgroup(int first, int lanes, Order order) {
  int sequence[LANES] = {};
  arrange(sequence, lanes, order);
  for (int i = 0; i < lanes; i++) {
    fibers[first + sequence[i]].next = i + 1 < lanes ? &fibers[first + sequence[i + 1]] : &scheduler;
  }
  while (true) {
    switch_to(&fibers[first + sequence[0]]);
    int waiting = 0;
    for (int i = first; i < first + lanes; i++) waiting += fibers[i].stop.state == AT_SIMD_OPERATION;
    if (!waiting) return;
    if (waiting < LANES || !stopped_together(first, LANES)) fail("divergence: only some lanes reach a SIMD operation");
    fibers[first].stop.operation(operands + first);
  }
}

void run_threadgroup(Triple grid, Triple full_size, Triple groups, Triple group, Order order) {
  for (int i = 0; i < variable_count; i++) {
    if (variables[i].memory) memset(variables[i].memory, POISON, variables[i].bytes);
  }
  // A threadgroup at the edge of the grid has only the threads that are inside.
  const Triple start = {group.x * full_size.x, group.y * full_size.y, group.z * full_size.z};
  const Triple size = {smaller(full_size.x, grid.x - start.x), smaller(full_size.y, grid.y - start.y),
                       smaller(full_size.z, grid.z - start.z)};
  const unsigned threads = volume(size), simdgroups = parts(threads, LANES);
  for (unsigned i = 0; i < threads; i++) {
    const Triple inside = place(i, size);
    fibers[i].position = {
        .threads_per_grid = grid,
        .threadgroups_per_grid = groups,
        .threads_per_threadgroup = size,
        .thread_position_in_grid = {start.x + inside.x, start.y + inside.y, start.z + inside.z},
        .threadgroup_position_in_grid = group,
        .thread_position_in_threadgroup = inside,
        .threads_per_simdgroup = LANES,
        .simdgroups_per_threadgroup = simdgroups,
        .thread_index_in_threadgroup = i,
        .simdgroup_index_in_threadgroup = i / LANES,
        .thread_index_in_simdgroup = i % LANES,
    };
  }
  do {
    int sequence[MAX_THREADS / LANES] = {};
    arrange(sequence, simdgroups, order);
    for (unsigned i = 0; i < simdgroups; i++) {
      const int first = sequence[i] * LANES;
      run_simdgroup(first, smaller(LANES, threads - first), order);
    }
    if (!stopped_together(0, threads)) fail("divergence: only some threads reach a barrier");
  } while (fibers[0].stop.state != DONE);
}

void run_grid(Triple grid, Triple size, Order order) {
  const Triple groups = {parts(grid.x, size.x), parts(grid.y, size.y), parts(grid.z, size.z)};
  for (unsigned step = 0; step < volume(groups); step++) {
    const unsigned index = order == BACKWARD ? volume(groups) - 1 - step : step;
    run_threadgroup(grid, size, groups, place(index, groups), order);
  }
}

Triple read_triple(char** words) {
  return {unsigned(atol(words[0])), unsigned(atol(words[1])), unsigned(atol(words[2]))};
}

void* copy_of(const void* memory, size_t bytes) { return memcpy(malloc(bytes), memory, bytes); }
}  // namespace

void emulator::fail(const char* message) {
  fprintf(stderr, "%s\n", message);
  _Exit(1);
}

void emulator::barrier() { stop(AT_BARRIER, nullptr); }

void emulator::simd_operation(void* given, Operation operation) {
  operands[current - fibers] = given;
  stop(AT_SIMD_OPERATION, operation);
}

void* emulator::threadgroup_memory(int number, unsigned bytes) {
  if (number >= MAX_VARIABLES) fail("too many threadgroup variables");
  Variable& variable = variables[number];
  if (!variable.memory) {
    // An allocation each, so that the sanitizer sees a step past either end, even through a pointer.
    variable = {memset(malloc(bytes), POISON, bytes), bytes};
    if (number >= variable_count) variable_count = number + 1;
    threadgroup_bytes += parts(bytes, 16) * 16;
    if (threadgroup_bytes > MAX_THREADGROUP_BYTES) fail("too much threadgroup memory");
  }
  if (variable.bytes != bytes) fail("a threadgroup variable must be declared in the kernel, not in a helper");
  return variable.memory;
}

int main(int count, char** arguments) {
  thorough = atoi(arguments[1]);
  const Triple grid = read_triple(arguments + 2), size = read_triple(arguments + 5);
  const int inputs = atoi(arguments[8]), all = count - 9;
  if (!grid.x || !grid.y || !grid.z || !volume(size)) fail("the grid or the threadgroup is empty");
  if (volume(size) > MAX_THREADS) fail("a threadgroup has at most 1024 threads");
  if (all > MAX_BUFFERS) fail("a kernel has at most 31 buffers");

  size_t bytes[MAX_BUFFERS];
  void *initial[MAX_BUFFERS], *first_results[MAX_BUFFERS];
  for (int i = 0; i < all; i++) {
    // An allocation each, of the exact size, so that the sanitizer sees a step past either end.
    bytes[i] = atol(arguments[9 + i]);
    buffers[i] = malloc(bytes[i]);
    if (fread(buffers[i], 1, bytes[i], stdin) != bytes[i]) fail("a buffer is cut short");
    if (i >= inputs) initial[i] = copy_of(buffers[i], bytes[i]);
  }
  for (unsigned thread = 0; thread < volume(size); thread++) make_fiber(thread);
  for (int order = FORWARD; order < (thorough ? ORDERS : 1); order++) {
    for (int i = inputs; i < all; i++) memcpy(buffers[i], initial[i], bytes[i]);
    run_grid(grid, size, Order(order));
    for (int i = inputs; i < all; i++) {
      if (order == FORWARD) first_results[i] = copy_of(buffers[i], bytes[i]);
      if (memcmp(first_results[i], buffers[i], bytes[i])) fail("race: the result depends on the order of the threads");
    }
  }
  for (int i = inputs; i < all; i++) fwrite(buffers[i], 1, bytes[i], stdout);
  fflush(stdout);
  _Exit(0);
}
