// Attention, one head of one document at a time, so that no work is spent between documents or outside a window.
// Scores exist a tile at a time; the backward pass computes them again from the log of each softmax's denominator.
//
// in: ends, index or none, rotations or none, noise or none; backward only: result, log totals, dresult; projections.
// numbers: heads, radius, then see Dropout.
#include <array>

#include "kernel.h"
#include "math.h"

namespace {

constexpr Size KEY_TILE = 512;

// One of queries, keys and values, among the columns of the projections.
struct Columns {
  float* data;
  Size stride;
  float* row(Size index) const { return data + index * stride; }
};

std::array<Columns, 3> find_columns(const Tensor* projections, Size width) {
  std::array<Columns, 3> found;
  for (Size part = 0; part < 3; projections++)
    for (Size column = 0; column < projections->columns; column += width)
      found[part++] = {projections->row() + column, projections->columns};
  return found;
}

struct Document {
  Size start, keys, first_query, queries;
};

// One head of one document, with its rotated queries and keys side by side in this thread's memory.
struct Head {
  const Call& call;
  const Document document;
  const Size head, size, column, radius;
  const Dropout drop;
  const float scale;
  const Size block;
  float *q, *k, *v, *spare;

  Head(const Call& call, const Document& document, Size head, Size size, const std::array<Columns, 3>& from)
      : call(call), document(document), head(head), size(size), column(head * size), radius(call.numbers[1]),
        drop(&call.numbers[2]), scale(1 / std::sqrt(float(size))), block(4 * radius < document.keys ? 32 : 128) {
    const Size each = (document.queries + 2 * document.keys) * size;
    thread_local std::vector<float> memory;
    memory.resize(std::max<size_t>(memory.size(), 2 * each + 2 * block * KEY_TILE + 16));
    q = memory.data() + (-reinterpret_cast<uintptr_t>(memory.data()) & 63) / sizeof(float);
    k = q + document.queries * size;
    v = k + document.keys * size;
    spare = q + each;
    for (Size i = 0; i < document.queries; i++)
      rotate(from[0].row(document.first_query + i) + column, q + i * size, place(i), scale, 1);
    for (Size i = 0; i < document.keys; i++) {
      rotate(from[1].row(document.start + i) + column, k + i * size, i, 1, 1);
      std::copy_n(from[2].row(document.start + i) + column, size, v + i * size);
    }
  }

  // Where a query stands in its document, and the keys that it sees.
  Size place(Size query) const {
    return call.in[1].data ? call.in[1].row<int32_t>()[document.first_query + query] - document.start : query;
  }
  Size low(Size query) const { return std::max<Size>(0, place(query) - radius); }
  Size high(Size query) const { return std::min(document.keys, place(query) + radius + 1); }

  uint32_t seed(Size query) const {
    return draw(draw(call.in[3].row<uint32_t>()[document.first_query + query], drop.site), head);
  }

  // Copies one vector, times `factor`, turned forward (direction 1) or back (-1) if there are rotary positions.
  void rotate(const float* x, float* y, Size position, float factor, float direction) const {
    if (!call.in[2].data) {
#pragma omp simd
      for (Size i = 0; i < size; i++) y[i] = x[i] * factor;
      return;
    }
    const Size half = size / 2;
    const float *cosines = call.in[2].row(position), *sines = cosines + half;
#pragma omp simd
    for (Size i = 0; i < half; i++) {
      const float cosine = cosines[i] * factor, sine = sines[i] * factor * direction;
      y[i] = x[i] * cosine - x[half + i] * sine;
      y[half + i] = x[half + i] * cosine + x[i] * sine;
    }
  }

  // Calls visit(first key, keys) with each tile of a block's scores in `scores`; what is out of sight is -infinity.
  template <class Visit>
  void each_tile(Size first, Size count, float* scores, Visit visit) const {
    for (Size key = low(first), end = high(first + count - 1); key < end; key += KEY_TILE) {
      const Size keys = std::min(KEY_TILE, end - key), stride = padded(keys);
      multiply(count, keys, size, {q + first * size, size}, {k + key * size, size, true}, scores, stride, false);
      for (Size i = 0; i < count; i++) {
        float* row = scores + i * stride;
        std::fill(row, row + std::clamp<Size>(low(first + i) - key, 0, keys), -INFINITY);
        std::fill(row + std::clamp<Size>(high(first + i) - key, 0, keys), row + stride, -INFINITY);
      }
      visit(key, keys, stride);
    }
  }

  // Rows of whole vectors leave no remainder for scalar code.
  static Size padded(Size keys) { return (keys + 15) & -16; }
};

template <class Work>
void each_head(const Call& call, const Tensor* projections, Size width, Work work) {
  const int32_t *ends = call.in[0].row<int32_t>(), *index = call.in[1].row<int32_t>();
  const auto slot = [&](Size token) {
    return index ? std::lower_bound(index, index + call.in[1].size(), token) - index : token;
  };
  std::vector<Document> documents;
  for (Size start = 0; start < call.in[0].size(); start = ends[start])
    documents.push_back({start, ends[start] - start, slot(start), slot(ends[start]) - slot(start)});
  // Longest first, so that the threads finish together.
  std::stable_sort(documents.begin(), documents.end(), [](auto& a, auto& b) { return a.keys > b.keys; });
  const Size heads = call.numbers[0];
  const auto columns = find_columns(projections, width);
  parallel(documents.size() * heads,
           [&](Size task) { work(Head(call, documents[task / heads], task % heads, width / heads, columns)); });
}

}  // namespace

// out: result, log totals (heads, queries).
KERNEL(attention) {
  each_head(call, &call.in[4], call.out[0].columns, [&](const Head& h) {
    const Size size = h.size;
    const Dropout drop = h.drop;
    float *scores = h.spare, *mixed = scores + h.block * KEY_TILE;
    for (Size first = 0; first < h.document.queries; first += h.block) {
      const Size count = std::min(h.block, h.document.queries - first);
      float most[128], total[128];
      std::fill_n(most, count, -3e38f);
      std::fill_n(total, count, 0.0f);
      std::fill_n(mixed, count * size, 0.0f);
      h.each_tile(first, count, scores, [&](Size key, Size keys, Size stride) {
        for (Size i = 0; i < count; i++) {
          float* row = scores + i * stride;
          const float before = most[i];
          most[i] = std::max(before, largest(row, stride));
          if (total[i] != 0 && most[i] != before) {  // Earlier tiles were scaled to a lower maximum.
            const float shrink = fast_exp(before - most[i]);
            total[i] *= shrink;
            for (Size j = 0; j < size; j++) mixed[i * size + j] *= shrink;
          }
          total[i] += exponentiate(row, stride, most[i]);
          if (!drop.threshold) continue;
          const uint32_t seed = h.seed(first + i);
#pragma omp simd
          for (int j = 0; j < int(stride); j++) row[j] *= drop.factor(seed, uint32_t(key) + j);
        }
        multiply(count, size, keys, {scores, stride}, {h.v + key * size, size}, mixed, size, true);
      });
      for (Size i = 0; i < count; i++) {
        const Size query = h.document.first_query + first + i;
        float* result = call.out[0].row(query) + h.column;
        const float share = 1 / total[i];
#pragma omp simd
        for (Size j = 0; j < size; j++) result[j] = mixed[i * size + j] * share;
        call.out[1].row(h.head)[query] = most[i] + std::log(total[i]);
      }
    }
  });
}

// out: a gradient for each projection.
KERNEL(attention_backward) {
  const Tensor &result = call.in[4], &log_totals = call.in[5], &dresult = call.in[6];
  const auto to = find_columns(call.out.data(), result.columns);
  each_head(call, &call.in[7], result.columns, [&](const Head& h) {
    const Document& document = h.document;
    const Size size = h.size;
    const Dropout drop = h.drop;
    float *scores = h.spare, *dscores = scores + h.block * KEY_TILE, *dq = dscores + h.block * KEY_TILE;
    float *dk = dq + document.queries * size, *dv = dk + document.keys * size;
    std::fill(dq, dv + document.keys * size, 0.0f);
    for (Size first = 0; first < document.queries; first += h.block) {
      const Size count = std::min(h.block, document.queries - first), query = document.first_query + first;
      const View dmixed{dresult.row(query) + h.column, dresult.columns};
      float expected[128];  // of the gradient, under each query's own distribution
      for (Size i = 0; i < count; i++)
        expected[i] = dot(dresult.row(query + i) + h.column, result.row(query + i) + h.column, size);
      h.each_tile(first, count, scores, [&](Size key, Size keys, Size stride) {
        multiply(count, keys, size, dmixed, {h.v + key * size, size, true}, dscores, stride, false);
        for (Size i = 0; i < count; i++) {
          float *p = scores + i * stride, *dp = dscores + i * stride;
          const float log_total = log_totals.row(h.head)[query + i], mean = expected[i];
          if (drop.threshold) {
            const uint32_t seed = h.seed(first + i);
#pragma omp simd
            for (int j = 0; j < int(stride); j++) {
              const float share = fast_exp(p[j] - log_total), kept = drop.factor(seed, uint32_t(key) + j);
              p[j] = share * kept;
              dp[j] = share * (dp[j] * kept - mean);
            }
          } else {
#pragma omp simd
            for (Size j = 0; j < stride; j++) {
              p[j] = fast_exp(p[j] - log_total);
              dp[j] = p[j] * (dp[j] - mean);
            }
          }
        }
        multiply(keys, size, count, {scores, stride, true}, dmixed, dv + key * size, size, true);
        multiply(keys, size, count, {dscores, stride, true}, {h.q + first * size, size}, dk + key * size, size, true);
        multiply(count, size, keys, {dscores, stride}, {h.k + key * size, size}, dq + first * size, size, true);
      });
    }
    for (Size i = 0; i < document.queries; i++)
      h.rotate(dq + i * size, to[0].row(document.first_query + i) + h.column, h.place(i), h.scale, -1);
    for (Size i = 0; i < document.keys; i++) {
      h.rotate(dk + i * size, to[1].row(document.start + i) + h.column, i, 1, -1);
      std::copy_n(dv + i * size, size, to[2].row(document.start + i) + h.column);
    }
  });
}
