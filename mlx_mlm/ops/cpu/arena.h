// Memory for large arrays. A step frees and allocates gigabytes, and malloc hands each such block back to the system,
// which must then clear it again page by page: a sixth of the step. Here the pages stay, and the lowest gap that fits
// is used, so that gradients take the place of the activations that came before them.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <utility>

class Arena {
 public:
  static constexpr size_t GRAIN = 4096;    // Sizes are multiples of it.
  static constexpr size_t KEPT = 4 << 20;  // Enough for a short text, whose every call would otherwise clear pages.

  // Address space only. If the system refuses even that, take() always fails.
  Arena() {
    const size_t size = size_t(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE);
    void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) return;
    madvise(start, size, MADV_HUGEPAGE);
    first_ = static_cast<char*>(start);
    end_ = first_ + size;
    gaps_[first_] = size;
  }

  bool holds(const char* address) const { return first_ <= address && address < end_; }

  char* take(size_t size) {
    const std::lock_guard lock(mutex_);
    const auto gap = std::find_if(gaps_.begin(), gaps_.end(), [&](auto& gap) { return gap.second >= size; });
    if (gap == gaps_.end()) return nullptr;
    const auto [start, room] = *gap;
    gaps_.erase(gap);
    if (room > size) gaps_[start + size] = room - size;
    return start;
  }

  void give(char* start, size_t size) {
    const std::lock_guard lock(mutex_);
    freed_more_ |= start + size > first_ + KEPT;
    auto next = gaps_.lower_bound(start);
    if (next != gaps_.end() && next->first == start + size) {
      size += next->second;
      next = gaps_.erase(next);
    }
    if (next != gaps_.begin() && std::prev(next)->first + std::prev(next)->second == start)
      std::prev(next)->second += size;
    else
      gaps_[start] = size;
  }

  // Hands the pages of every gap back to the system, except in the first KEPT bytes.
  void release() {
    const std::lock_guard lock(mutex_);
    if (!std::exchange(freed_more_, false)) return;
    for (const auto& [start, size] : gaps_)
      if (char* from = std::max(start, first_ + KEPT); from < start + size) clear(from, start + size - from);
  }

  // Hands back the pages that lie wholly within a block.
  static void clear(char* start, size_t size) {
    const uintptr_t page = sysconf(_SC_PAGESIZE);
    const uintptr_t from = (uintptr_t(start) + page - 1) & -page, to = (uintptr_t(start) + size) & -page;
    if (from < to) madvise(reinterpret_cast<void*>(from), to - from, MADV_DONTNEED);
  }

 private:
  std::mutex mutex_;
  char *first_ = nullptr, *end_ = nullptr;
  bool freed_more_ = false;  // than the first KEPT bytes, since the last release
  std::map<char*, size_t> gaps_;
};
