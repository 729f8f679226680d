// Runs a kernel on the CPU: one threadgroup at a time, each of its threads a fiber.
//
//     kernel THREADS GROUPS_X GROUPS_Y INPUTS BYTES...
//
// BYTES gives the size of every buffer. The first INPUTS of them are read from standard input, and the others are
// written to standard output. The grid is run in several thread orders, which must agree bit for bit.
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include "metal.h"

namespace {
constexpr int LANES = 32, MAX_THREADS = 1024, MAX_BUFFERS = 31, MAX_THREADGROUP_BYTES = 32768, STACK_BYTES = 32768;
// Huge in every type. NaN and -1 would not do: they are results that a kernel may owe.
constexpr int POISON = 0x7b;

enum State { READY, AT_BARRIER, AT_EXCHANGE, DONE };
enum Order { FORWARD, BACKWARD, SHUFFLED, ORDERS };

struct Fiber {
  ucontext_t context;
  State state;
  int line;
  Position position;
  char stack[STACK_BYTES];
};

Fiber fibers[MAX_THREADS];
ucontext_t scheduler;
int threads, current, priority[MAX_THREADS];
uint32_t given[MAX_THREADS], exchanged[MAX_THREADS];
void* buffers[MAX_BUFFERS];

[[noreturn]] void fail(const char* message) {
  fprintf(stderr, "%s\n", message);
  _Exit(1);
}

void suspend(State state, int line) {
  Fiber& fiber = fibers[current];
  fiber.state = state;
  fiber.line = line;
  // Two calls in place of swapcontext, which the address sanitizer intercepts, slowly and with a warning.
  getcontext(&fiber.context);
  if (fiber.state != READY) setcontext(&scheduler);
}

void resume(int thread) {
  volatile bool back = false;
  current = thread;
  getcontext(&scheduler);
  if (back) return;
  back = true;
  setcontext(&fibers[thread].context);
}

void fiber_main() {
  emulator::run_thread(buffers, fibers[current].position);
  suspend(DONE, 0);
}

// Wakes `count` threads if they all wait at the same place.
bool release(int first, int count, State state) {
  for (int i = first; i < first + count; i++) {
    if (fibers[i].state != state || fibers[i].line != fibers[first].line) return false;
  }
  for (int i = first; i < first + count; i++) fibers[i].state = READY;
  return true;
}

int poison_threadgroup_memory(dl_phdr_info* program, size_t, void*) {
  for (int i = 0; i < program->dlpi_phnum; i++) {
    if (program->dlpi_phdr[i].p_type != PT_TLS) continue;
    if (program->dlpi_phdr[i].p_memsz > MAX_THREADGROUP_BYTES) fail("too much threadgroup memory");
    memset(program->dlpi_tls_data, POISON, program->dlpi_phdr[i].p_memsz);
  }
  return 1;  // the program comes first; the libraries are left alone
}

void run_group(uint x, uint y, Order order) {
  dl_iterate_phdr(poison_threadgroup_memory, nullptr);
  for (int i = 0; i < threads; i++) {
    Fiber& fiber = fibers[i];
    fiber.state = READY;
    fiber.position = {{x, y, 0}, {uint(i), 0, 0}, uint(i / LANES), uint(i % LANES)};
    getcontext(&fiber.context);
    fiber.context.uc_stack = {fiber.stack, 0, STACK_BYTES};
    makecontext(&fiber.context, fiber_main, 0);
    int place = order == SHUFFLED ? rand() % (i + 1) : i;
    priority[i] = priority[place];
    priority[place] = order == BACKWARD ? threads - 1 - i : i;
  }
  // The first thread that can run always does, so a SIMD group gets as far ahead as the barriers let it.
  for (int next = 0; next < threads; next++) {
    int thread = priority[next], first = thread - thread % LANES;
    if (fibers[thread].state != READY) continue;
    resume(thread);
    if (release(first, LANES, AT_EXCHANGE)) {
      memcpy(exchanged + first, given + first, LANES * sizeof(uint32_t));
      next = -1;
    } else if (release(0, threads, AT_BARRIER)) {
      next = -1;
    }
  }
  for (int i = 0; i < threads; i++) {
    if (fibers[i].state == AT_EXCHANGE) fail("divergence: only some lanes reach a SIMD operation");
  }
  if (!release(0, threads, DONE)) fail("divergence: only some threads reach a barrier");
}
}  // namespace

void emulator::barrier(int line) { suspend(AT_BARRIER, line); }

const void* emulator::exchange(const void* word, int line) {
  memcpy(&given[current], word, sizeof(uint32_t));
  suspend(AT_EXCHANGE, line);
  return exchanged + current - current % LANES;
}

float16_t::float16_t(float value) {
  float size = __builtin_fabsf(value);
  if (value != value) {
    bits = 0x7e00;
  } else if (size >= 65520.0f) {
    bits = 0x7c00;
  } else {
    // A significand that rounds up to 2 carries into the exponent by itself.
    int exponent = size < 0x1p-14f ? -14 : __builtin_ilogbf(size);
    bits = ((exponent + 14) << 10) + int(__builtin_nearbyintf(__builtin_ldexpf(size, 10 - exponent)));
  }
  if (__builtin_signbit(value)) bits |= 0x8000;
}

float16_t::operator float() const {
  int exponent = bits >> 10 & 31, fraction = bits & 1023;
  float size = exponent == 31  ? (fraction ? __builtin_nanf("") : __builtin_inff())
               : exponent == 0 ? __builtin_ldexpf(fraction, -24)
                               : __builtin_ldexpf(1024 + fraction, exponent - 25);
  return bits & 0x8000 ? -size : size;
}

int main(int count, char** arguments) {
  threads = atoi(arguments[1]);
  int groups_x = atoi(arguments[2]), groups_y = atoi(arguments[3]), inputs = atoi(arguments[4]), all = count - 5;
  if (threads % LANES || threads > MAX_THREADS || all > MAX_BUFFERS) fail("this launch cannot be emulated");

  size_t bytes[MAX_BUFFERS];
  void* first_results[MAX_BUFFERS];
  for (int i = 0; i < all; i++) {
    // An allocation each, of the exact size, so that the sanitizer sees a step past either end.
    bytes[i] = atol(arguments[5 + i]);
    buffers[i] = malloc(bytes[i]);
    if (i < inputs && fread(buffers[i], 1, bytes[i], stdin) != bytes[i]) fail("an input is cut short");
  }
  for (int order = FORWARD; order < ORDERS; order++) {
    for (int i = inputs; i < all; i++) memset(buffers[i], POISON, bytes[i]);
    for (int step = 0, groups = groups_x * groups_y; step < groups; step++) {
      int group = order == BACKWARD ? groups - 1 - step : step;
      run_group(group % groups_x, group / groups_x, Order(order));
    }
    for (int i = inputs; i < all; i++) {
      if (order == FORWARD) first_results[i] = memcpy(malloc(bytes[i]), buffers[i], bytes[i]);
      if (memcmp(first_results[i], buffers[i], bytes[i])) fail("race: the result depends on the order of the threads");
    }
  }
  for (int i = inputs; i < all; i++) fwrite(buffers[i], 1, bytes[i], stdout);
  fflush(stdout);
  _Exit(0);
}
