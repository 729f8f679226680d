// Attention, one head of one document at a time, so that no work is spent between documents or outside a window.
// Scores exist a tile at a time; the backward pass computes them again from the log of each softmax's denominator.
#pragma once

#include <array>

#include "kernel.h"
#include "math.h"

namespace {

// The inputs, of which all but ENDS may be absent. The backward pass has RESULT to DRESULT; the projections come last.
// With POSITIONS there is a rotation for each token, otherwise for each position. SOURCE_KEYS is for cross-attention:
// (2, queries), each query's first key and one past its last. ENTRIES and TABLE are read by the Terms below.
// KEY_ENDS and RANKS are a layout's attention pattern.
enum Input {
  ENDS, INDEX, ROTATIONS, NOISE, POSITIONS, SOURCE_KEYS, KEY_ENDS, RANKS, ENTRIES, TABLE, RESULT, LOG_TOTALS, DRESULT
};
enum Number { HEADS, RADIUS, CAUSAL, SCALE, DROPOUT, EXTRA = DROPOUT + 3 };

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

// The scores of `count` queries from `first` on, with `keys` keys from `key` on.
struct Tile {
  Size first, count, key, keys, stride;
};

// One head of one document, with its rotated queries and keys side by side in this thread's memory.
struct Head {
  const Call& call;
  const Document document;
  const Size head, size, column, radius;
  const bool causal;
  const int32_t* positions;  // of the document's tokens, or null if they count from 0
  const int32_t *key_ends, *query_ranks, *key_ranks;  // of the document's tokens, or null
  const Dropout drop;
  const float scale;
  const Size block;
  float *q, *k, *v, *spare;

  Head(const Call& call, const Document& document, Size head, Size size, const std::array<Columns, 3>& from)
      : call(call), document(document), head(head), size(size), column(head * size), radius(call.numbers[RADIUS]),
        causal(call.numbers[CAUSAL]),
        positions(of_tokens(POSITIONS)), key_ends(of_tokens(KEY_ENDS)), query_ranks(of_tokens(RANKS)),
        key_ranks(of_tokens(RANKS, 1)), drop(&call.numbers[DROPOUT]), scale(call.numbers[SCALE]), block(block_size()) {
    const Size each = (document.queries + 2 * document.keys) * size;
    thread_local std::vector<float> memory;
    memory.resize(std::max<size_t>(memory.size(), 2 * each + 2 * block * KEY_TILE + 16));
    q = memory.data() + (-reinterpret_cast<uintptr_t>(memory.data()) & 63) / sizeof(float);
    k = q + document.queries * size;
    v = k + document.keys * size;
    spare = q + each;
    for (Size i = 0; i < document.queries; i++)
      rotate(from[0].row(document.first_query + i) + column, q + i * size, token(i), scale, 1);
    for (Size i = 0; i < document.keys; i++) {
      rotate(from[1].row(document.start + i) + column, k + i * size, i, 1, 1);
      std::copy_n(from[2].row(document.start + i) + column, size, v + i * size);
    }
  }

  const int32_t* of_tokens(Input input, Size row = 0) const {
    return call.in[input].data ? call.in[input].row<int32_t>(row) + document.start : nullptr;
  }

  // A block reads every key that one of its queries sees, so it is small where neighbours see different keys.
  Size block_size() const {
    const bool grows = key_ends && !key_ranks && key_ends[0] < document.start + document.keys;
    return 4 * radius < document.keys || (grows && document.keys <= 256) ? 32 : grows ? 64 : 128;
  }

  // A query's token index in its document, a token's position, and the number of tokens before a position.
  Size token(Size query) const {
    return call.in[INDEX].data ? call.in[INDEX].row<int32_t>()[document.first_query + query] - document.start : query;
  }
  Size position(Size token) const { return positions ? positions[token] : token; }
  Size before(Size position) const {
    if (!positions) return std::clamp<Size>(position, 0, document.keys);
    return std::lower_bound(positions, positions + document.keys, position) - positions;
  }

  // The keys that a query sees, unless ranks hide some. Neither bound ever decreases.
  Size low(Size query) const { return before(position(token(query)) - radius); }
  Size high(Size query) const {
    const Size own = token(query), end = causal ? own + 1 : before(position(own) + radius + 1);
    return key_ends ? std::min<Size>(end, key_ends[own] - document.start) : end;
  }

  uint32_t seed(Size query) const {
    return random_bits(random_bits(call.in[NOISE].row<uint32_t>()[document.first_query + query], drop.site), head);
  }

  // Copies one vector, times `factor`, rotated forward (direction 1) or back (-1) if there are rotary positions.
  void rotate(const float* x, float* y, Size token, float factor, float direction) const {
    if (!call.in[ROTATIONS].data) {
#pragma omp simd
      for (Size i = 0; i < size; i++) y[i] = x[i] * factor;
      return;
    }
    const Size half = size / 2;
    const float *cosines = call.in[ROTATIONS].row(positions ? document.start + token : token), *sines = cosines + half;
#pragma omp simd
    for (Size i = 0; i < half; i++) {
      const float cosine = cosines[i] * factor, sine = sines[i] * factor * direction;
      y[i] = x[i] * cosine - x[half + i] * sine;
      y[half + i] = x[half + i] * cosine + x[i] * sine;
    }
  }

  // Calls visit(first key, keys) with each tile of a block's scores in `scores`; masked scores are -infinity.
  template <class Terms, class Visit>
  void each_tile(Size first, Size count, float* scores, Terms& terms, Visit visit) const {
    for (Size key = low(first), end = high(first + count - 1); key < end; key += KEY_TILE) {
      const Size keys = std::min(KEY_TILE, end - key), stride = padded(keys);
      multiply(count, keys, size, {q + first * size, size}, {k + key * size, size, true}, scores, stride, false);
      terms.add({first, count, key, keys, stride}, scores);
      for (Size i = 0; i < count; i++) {
        float* row = scores + i * stride;
        std::fill(row, row + std::clamp<Size>(low(first + i) - key, 0, keys), -INFINITY);
        std::fill(row + std::clamp<Size>(high(first + i) - key, 0, keys), row + stride, -INFINITY);
        if (!key_ranks) continue;
        const int32_t rank = query_ranks[token(first + i)], *ranks = key_ranks + key;
#pragma omp simd
        for (Size j = 0; j < keys; j++) row[j] = ranks[j] <= rank ? row[j] : -INFINITY;
      }
      visit(key, keys, stride);
    }
  }

  // Rows of whole vectors leave no remainder for scalar code.
  static Size padded(Size keys) { return (keys + 15) & -16; }
};

// Longest first, so that the threads finish together.
std::vector<Document> find_documents(const Call& call) {
  const int32_t *ends = call.in[ENDS].row<int32_t>(), *index = call.in[INDEX].row<int32_t>();
  const int32_t *low = call.in[SOURCE_KEYS].row<int32_t>(0), *high = call.in[SOURCE_KEYS].row<int32_t>(1);
  const auto slot = [&](Size token) {
    return index ? std::lower_bound(index, index + call.in[INDEX].size(), token) - index : token;
  };
  std::vector<Document> documents;
  for (Size start = 0; start < call.in[ENDS].size(); start = ends[start]) {
    const Size first = low ? low[start] : start, keys = (high ? high[start] : ends[start]) - first;
    if (keys) documents.push_back({first, keys, slot(start), slot(ends[start]) - slot(start)});
  }
  std::stable_sort(documents.begin(), documents.end(), [](auto& a, auto& b) { return a.keys > b.keys; });
  return documents;
}

// Terms add to the scores what depends on distance. They are made for one head of one document, and have:
//   add(tile, scores)
//   back(tile, dscores), and after the last tile finish(dq, dk), to add their part to the gradients.

// One head's part of the outputs, which are the result and the log totals (heads, queries).
template <class Terms>
void attend(const Head& h, Terms terms) {
  const Call& call = h.call;
  const Size size = h.size;
  const Dropout drop = h.drop;
  float *scores = h.spare, *sums = scores + h.block * KEY_TILE;
  for (Size first = 0; first < h.document.queries; first += h.block) {
    const Size count = std::min(h.block, h.document.queries - first);
    float maximum[128], total[128];
    std::fill_n(maximum, count, -3e38f);
    std::fill_n(total, count, 0.0f);
    std::fill_n(sums, count * size, 0.0f);
    h.each_tile(first, count, scores, terms, [&](Size key, Size keys, Size stride) {
      for (Size i = 0; i < count; i++) {
        float* row = scores + i * stride;
        const float before = maximum[i];
        maximum[i] = std::max(before, largest(row, stride));
        if (total[i] != 0 && maximum[i] != before) {  // Earlier tiles were scaled to a lower maximum.
          const float shrink = fast_exp(before - maximum[i]);
          total[i] *= shrink;
          for (Size j = 0; j < size; j++) sums[i * size + j] *= shrink;
        }
        total[i] += exponentiate(row, stride, maximum[i]);
        if (!drop.threshold) continue;
        const uint32_t seed = h.seed(first + i);
#pragma omp simd
        for (int j = 0; j < int(stride); j++) row[j] *= drop.factor(seed, uint32_t(key) + j);
      }
      multiply(count, size, keys, {scores, stride}, {h.v + key * size, size}, sums, size, true);
    });
    for (Size i = 0; i < count; i++) {
      const Size query = h.document.first_query + first + i;
      float* result = call.out[0].row(query) + h.column;
      const bool sees_nothing = total[i] == 0 && h.key_ranks;
      const float inverse = sees_nothing ? 0 : 1 / total[i];
#pragma omp simd
      for (Size j = 0; j < size; j++) result[j] = sums[i * size + j] * inverse;
      call.out[1].row(h.head)[query] = sees_nothing ? 0 : maximum[i] + std::log(total[i]);
    }
  }
}

// One head's part of the gradients of the projections, which are the first outputs.
template <class Terms>
void attend_backward(const Head& h, Terms terms) {
  const Tensor &result = h.call.in[RESULT], &log_totals = h.call.in[LOG_TOTALS], &dresult = h.call.in[DRESULT];
  const auto to = find_columns(h.call.out.data(), result.columns);
  const Document& document = h.document;
  const Size size = h.size;
  const Dropout drop = h.drop;
  float *scores = h.spare, *dscores = scores + h.block * KEY_TILE, *dq = dscores + h.block * KEY_TILE;
  float *dk = dq + document.queries * size, *dv = dk + document.keys * size;
  std::fill(dq, dv + document.keys * size, 0.0f);
  for (Size first = 0; first < document.queries; first += h.block) {
    const Size count = std::min(h.block, document.queries - first), query = document.first_query + first;
    const View dy{dresult.row(query) + h.column, dresult.columns};
    float expected[128];  // of the gradient, under each query's own distribution
    for (Size i = 0; i < count; i++)
      expected[i] = dot(dresult.row(query + i) + h.column, result.row(query + i) + h.column, size);
    h.each_tile(first, count, scores, terms, [&](Size key, Size keys, Size stride) {
      multiply(count, keys, size, dy, {h.v + key * size, size, true}, dscores, stride, false);
      for (Size i = 0; i < count; i++) {
        float *p = scores + i * stride, *dp = dscores + i * stride;
        const float log_total = log_totals.row(h.head)[query + i], mean = expected[i];
        if (drop.threshold) {
          const uint32_t seed = h.seed(first + i);
#pragma omp simd
          for (int j = 0; j < int(stride); j++) {
            const float weight = fast_exp(p[j] - log_total), kept = drop.factor(seed, uint32_t(key) + j);
            p[j] = weight * kept;
            dp[j] = weight * (dp[j] * kept - mean);
          }
        } else {
#pragma omp simd
          for (Size j = 0; j < stride; j++) {
            p[j] = fast_exp(p[j] - log_total);
            dp[j] = p[j] * (dp[j] - mean);
          }
        }
      }
      terms.back({first, count, key, keys, stride}, dscores);
      multiply(keys, size, count, {scores, stride, true}, dy, dv + key * size, size, true);
      multiply(keys, size, count, {dscores, stride, true}, {h.q + first * size, size}, dk + key * size, size, true);
      multiply(count, size, keys, {dscores, stride}, {h.k + key * size, size}, dq + first * size, size, true);
    });
  }
  terms.finish(dq, dk);
  for (Size i = 0; i < document.queries; i++)
    h.rotate(dq + i * size, to[0].row(document.first_query + i) + h.column, h.token(i), h.scale, -1);
  for (Size i = 0; i < document.keys; i++) {
    h.rotate(dk + i * size, to[1].row(document.start + i) + h.column, i, 1, -1);
    std::copy_n(dv + i * size, size, to[2].row(document.start + i) + h.column);
  }
}

}  // namespace
