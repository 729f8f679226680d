// Attention of a few queries to keys and values that lie in slots. ../cached_attention.py describes the arrays.
#include <array>

#include "kernel.h"
#include "math.h"

namespace {

enum Input { KEYS, VALUES, MASK, PLACES, ROTATIONS, PROJECTIONS };
constexpr Size QUERIES = 8;  // at a time. They share each read of a key.

// A token's query (part 0), key (1) or value (2), among the columns of the projections.
const float* projected(const Call& call, Size part, Size token) {
  Size column = part * call.in[KEYS].columns;
  const Tensor* from = &call.in[PROJECTIONS];
  for (; column >= from->columns; from++) column -= from->columns;
  return from->row(token) + column;
}

// Copies `count` numbers, which are whole heads. Each head is rotated if there is a `rotation`.
void rotate(const float* x, float* y, Size count, Size size, const float* rotation) {
  if (!rotation) return void(std::copy_n(x, count, y));
  const Size half = size / 2;
  for (Size head = 0; head < count; head += size) {
#pragma omp simd
    for (Size i = 0; i < half; i++) {
      y[head + i] = x[head + i] * rotation[i] - x[head + half + i] * rotation[half + i];
      y[head + half + i] = x[head + half + i] * rotation[i] + x[head + i] * rotation[half + i];
    }
  }
}

void write_slots(const Call& call, Size groups, Size size) {
  for (const int part : {KEYS, VALUES})
    if (call.out[part].data != call.in[part].data)
      std::copy_n(call.in[part].row(), call.in[part].size(), call.out[part].row());
  const Size queries = call.in[PLACES].size(), width = call.in[KEYS].columns;
  for (Size token = 0; token < groups * queries; token++) {
    const Size row = call.in[PLACES].row<int32_t>()[token % queries] * groups + token / queries;
    rotate(projected(call, 1, token), call.out[KEYS].row(row), width, size, call.in[ROTATIONS].row(token));
    std::copy_n(projected(call, 2, token), width, call.out[VALUES].row(row));
  }
}

}  // namespace

// numbers: heads, scale. out: with PLACES, the new keys and values; then the result.
KERNEL(cached_attention) {
  const Tensor &mask = call.in[MASK], &result = call.out.back();
  const Size heads = call.numbers[0], size = result.columns / heads, slots = mask.columns;
  const Size groups = call.in[KEYS].rows / slots, queries = result.rows / groups, masks = mask.rows / result.rows;
  const float scale = call.numbers[1];
  const bool writes = call.in[PLACES].data;
  if (writes) write_slots(call, groups, size);
  const Tensor &keys = (writes ? call.out : call.in)[KEYS], &values = (writes ? call.out : call.in)[VALUES];

  // A task takes neighbouring heads, so that it reads long runs of memory.
  const Size blocks = (queries + QUERIES - 1) / QUERIES;
  const Size parts = std::clamp<Size>(thread_count() / (groups * blocks), 1, heads);
  parallel(groups * blocks * parts, [&](Size task) {
    const Size group = task / parts / blocks, first = task / parts % blocks * QUERIES, part = task % parts;
    const Size count = std::min(QUERIES, queries - first), first_token = group * queries + first;
    const Size first_head = heads * part / parts, own = heads * (part + 1) / parts - first_head;
    const Size column = first_head * size, columns = own * size;
    const auto mask_row = [&](Size query, Size head) {
      return mask.row((group * masks + (masks > 1 ? first_head + head : 0)) * queries + first + query);
    };
    thread_local std::vector<float> memory;
    memory.resize(std::max<size_t>(memory.size(), count * (columns + own * slots)));
    float *q = memory.data(), *scores = q + count * columns;
    for (Size i = 0; i < count; i++)
      rotate(projected(call, 0, first_token + i) + column, q + i * columns, columns, size,
             call.in[ROTATIONS].row(first_token + i));

    // visit(query, slot, its number among the slots that the query sees). Returns those counts.
    const auto each_seen = [&](auto visit) {
      std::array<Size, QUERIES> seen{};
      for (Size slot = 0; slot < slots; slot++)
        for (Size i = 0; i < count; i++)
          if (mask_row(i, 0)[slot] != -INFINITY) visit(i, slot, seen[i]++);
      return seen;
    };
    const auto seen = each_seen([&](Size i, Size slot, Size number) {
      const float* key = keys.row(slot * groups + group) + column;
      for (Size head = 0; head < own; head++)
        scores[(i * own + head) * slots + number] =
            scale * dot(q + i * columns + head * size, key + head * size, size) + mask_row(i, head)[slot];
    });
    for (Size i = 0; i < count; i++) {
      std::fill_n(result.row(first_token + i) + column, columns, 0.0f);
      for (Size head = 0; head < own; head++) {
        float* row = scores + (i * own + head) * slots;
        const float inverse = 1 / exponentiate(row, seen[i], largest(row, seen[i]));
        for (Size j = 0; j < seen[i]; j++) row[j] *= inverse;
      }
    }
    each_seen([&](Size i, Size slot, Size number) {
      const float* value = values.row(slot * groups + group) + column;
      float* sums = result.row(first_token + i) + column;
      for (Size head = 0; head < own; head++) {
        const float weight = scores[(i * own + head) * slots + number];
#pragma omp simd
        for (Size j = head * size; j < (head + 1) * size; j++) sums[j] += weight * value[j];
      }
    });
  });
}
