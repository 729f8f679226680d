// A pool in which the caller works too and never waits for a thread to wake up. OpenMP's barriers do wait, which
// costs milliseconds an op whenever another program has one of the cores.
#include <atomic>
#include <chrono>
#include <exception>
#include <thread>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

#include "kernel.h"

namespace {

struct Job {
  const std::function<void(Size)>& task;
  Size count;
  std::atomic<Size> next = 0;
  std::atomic_flag failed = ATOMIC_FLAG_INIT;
  std::exception_ptr error = nullptr;
};

int threads = 1;
std::atomic<Job*> current = nullptr;
std::atomic<int> generation = 0, helping = 0;

void work(Job& job) {
#if defined(__x86_64__)
  // Denormal numbers, which small gradients become, take some processors a hundred times as long.
  const unsigned mode = _mm_getcsr();
  _mm_setcsr(mode | 0x8040);
#endif
  try {
    for (Size index; (index = job.next++) < job.count;) job.task(index);
  } catch (...) {
    if (!job.failed.test_and_set()) job.error = std::current_exception();
  }
#if defined(__x86_64__)
  _mm_setcsr(mode);
#endif
}

// Waits a short time, and keeps the core. A thread that sleeps is slow to wake, and one that yields to another program
// is gone for milliseconds.
template <class Condition>
void spin_until(Condition done) {
  using Clock = std::chrono::steady_clock;
  const auto deadline = Clock::now() + std::chrono::microseconds(500);
  while (!done() && Clock::now() < deadline) {
#if defined(__x86_64__)
    _mm_pause();
#endif
  }
}

void serve() {
  for (int seen = 0;;) {
    spin_until([&] { return generation != seen; });  // The next op usually follows at once.
    generation.wait(seen);
    seen = generation;
    helping++;
    if (Job* job = current) work(*job);
    helping--;
  }
}

}  // namespace

void start_threads(int count) {
  for (; threads < count; threads++) std::thread(serve).detach();
}

int thread_count() { return threads; }

void parallel(Size count, const std::function<void(Size)>& task) {
  Job job{task, count};
  const bool shared = count > 1 && threads > 1;
  if (shared) {
    current = &job;
    generation++;
    generation.notify_all();
  }
  work(job);
  if (shared) {
    current = nullptr;
    spin_until([] { return !helping; });
    while (helping) std::this_thread::yield();
  }
  if (job.error) std::rethrow_exception(job.error);
}
