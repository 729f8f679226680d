// Attention for inference, with no dropout and no bias. Each query has one lane of a vector. The softmax then needs
// no sums across lanes, and keys and values are used as they lie. The head size must be a multiple of ROWS.
#include "attention.h"
#include "lanes.h"

namespace {

constexpr int ROWS = 4;
constexpr Size KEYS = 96;  // at a time, so that their scores stay in the first-level cache

// 2^x for x <= 0, to about one unit in the last place. Zero from -127 down; NaN stays NaN.
INLINE Floats power_of_two(Floats x) {
  constexpr float rounder = 12582912.0f + 127;  // Adding it leaves the result's exponent in the low bits.
  x = -127.0f > x ? Floats{} - 127.0f : x;
  const Floats shifted = x + rounder, r = x - (shifted - rounder);
  Floats series = r * 1.54035304e-4f + 1.33335581e-3f;
  for (const float coefficient : {9.61812911e-3f, 5.55041087e-2f, 0.240226507f, 0.693147181f, 1.0f})
    series = series * r + coefficient;
  return series * Floats(Integers(shifted) << 23);
}

// Up to VECTORS * LANES queries. The scores are in powers of two.
template <int VECTORS>
__attribute__((noinline)) void attend_in_lanes(const Head& h, Size first, Size count) {
  using Row = Floats[VECTORS];
  const Size size = h.size, last = first + count - 1;
  Row* queries = reinterpret_cast<Row*>(thread_vectors((2 * size + KEYS) * VECTORS));
  Row *results = queries + size, *scores = results + size;
  Row maximum, total = {};
  for (int v = 0; v < VECTORS; v++) {
    columns_to_vectors(h.q + (first + v * LANES) * size, size, count - v * LANES, size, *queries + v, VECTORS, [] {});
    maximum[v] = Floats{} - 3e38f;
  }
  const Size begin = h.low(first), end = h.high(last);
  const bool masked = h.low(last) > begin || h.high(first) < end;
  Integers low[VECTORS] = {}, high[VECTORS] = {};
  for (Size i = 0; masked && i < VECTORS * LANES; i++) {
    low[i / LANES][i % LANES] = h.low(std::min(first + i, last));
    high[i / LANES][i % LANES] = h.high(std::min(first + i, last));
  }
  Integers rank[VECTORS] = {};
  for (Size i = 0; h.key_ranks && i < VECTORS * LANES; i++)
    rank[i / LANES][i % LANES] = h.query_ranks[h.token(std::min(first + i, last))];

  for (Size key = begin; key < end; key += KEYS) {
    const Size keys = std::min(KEYS, end - key);
    for (Size j = 0; j < keys; j += ROWS) {  // Past the last key it reads the head's other memory, which is ignored.
      Floats sums[ROWS][VECTORS] = {};
      add_products(sums, h.k + (key + j) * size, size, 1, *queries, size, [] {});
      UNROLLED for (int i = 0; i < ROWS; i++) UNROLLED for (int v = 0; v < VECTORS; v++) scores[j + i][v] = sums[i][v];
    }
    for (int32_t j = 0, at = key; masked && j < keys; j++, at++)
      UNROLLED for (int v = 0; v < VECTORS; v++)
        scores[j][v] = (at >= low[v]) & (at < high[v]) ? scores[j][v] : Floats{} - INFINITY;
    for (Size j = 0; h.key_ranks && j < keys; j++)
      UNROLLED for (int v = 0; v < VECTORS; v++)
        scores[j][v] = h.key_ranks[key + j] <= rank[v] ? scores[j][v] : Floats{} - INFINITY;

    Row highest, shrink, sum = {};
    UNROLLED for (int v = 0; v < VECTORS; v++) highest[v] = maximum[v];
    for (Size j = 0; j < keys; j++)
      UNROLLED for (int v = 0; v < VECTORS; v++) highest[v] = scores[j][v] > highest[v] ? scores[j][v] : highest[v];
    for (Size j = 0; j < keys; j++)
      UNROLLED for (int v = 0; v < VECTORS; v++) sum[v] += scores[j][v] = power_of_two(scores[j][v] - highest[v]);
    UNROLLED for (int v = 0; v < VECTORS; v++) {
      shrink[v] = power_of_two(maximum[v] - highest[v]);  // Earlier keys were scaled to a lower maximum.
      total[v] = total[v] * shrink[v] + sum[v];
      maximum[v] = highest[v];
    }

    for (Size column = 0; column < size; column += ROWS) {
      Floats sums[ROWS][VECTORS];
      UNROLLED for (int i = 0; i < ROWS; i++) UNROLLED for (int v = 0; v < VECTORS; v++)
        sums[i][v] = key == begin ? Floats{} : results[column + i][v] * shrink[v];
      add_products(sums, h.v + key * size + column, 1, size, *scores, keys, [] {});
      UNROLLED for (int i = 0; i < ROWS; i++) UNROLLED for (int v = 0; v < VECTORS; v++)
        results[column + i][v] = sums[i][v];
    }
  }

  for (int v = 0; v < VECTORS; v++) {
    Floats inverse = 1 / total[v];
    if (h.key_ranks) inverse = total[v] == 0.0f ? Floats{} : inverse;  // The ranks may hide a whole window.
    for (Size column = 0; column < size; column += LANES) {
      Floats square[LANES];
      UNROLLED for (int i = 0; i < LANES; i++) square[i] = results[column + i][v] * inverse;
      transpose(square);
      for (Size i = 0; i < std::min<Size>(LANES, count - v * LANES); i++)
        store(h.call.out[0].row(h.document.first_query + first + v * LANES + i) + h.column + column, square[i],
              size - column);
    }
  }
}

}  // namespace

// in and numbers: as for attention, with the scale multiplied by log2(e). out: the result.
KERNEL(inference_attention) {
  const Size heads = call.numbers[HEADS], width = call.out[0].columns;
  const auto documents = find_documents(call);
  const auto columns = find_columns(&call.in[RESULT], width);
  // A task takes neighbouring heads, which share cache lines and pages.
  const Size parts = std::clamp<Size>(4 * thread_count() / std::max<Size>(1, documents.size()), 1, heads);
  parallel(documents.size() * parts, [&](Size task) {
    const Document& document = documents[task / parts];
    const Size part = task % parts, vectors = (document.queries + LANES - 1) / LANES;
    const Size blocks = (vectors + TILE_VECTORS - 1) / TILE_VECTORS;
    for (Size head = heads * part / parts; blocks && head < heads * (part + 1) / parts; head++) {
      const Head h(call, document, head, width / heads, columns);
      for (Size block = 0; block < blocks; block++) {
        const Size begin = vectors * block / blocks, end = vectors * (block + 1) / blocks, first = begin * LANES;
        with_constant<TILE_VECTORS>(end - begin, [&](auto constant) {
          attend_in_lanes<constant()>(h, first, std::min(document.queries, end * LANES) - first);
        });
      }
    }
  });
}
