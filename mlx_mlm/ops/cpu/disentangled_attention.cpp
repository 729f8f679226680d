// DeBERTa's attention: a score also has its query times a key for their distance, and its key times a query for it.
//
// TABLE holds the distances' keys, then their queries; the two numbers from EXTRA on say which of these there are.
// ENTRIES gives the row for each distance (key minus query), from -reach to reach. It never increases.
#include "attention.h"

namespace {

// The products of a document's queries, or of its keys, with the rows of the table that its distances can select.
struct Side {
  const float* vectors = nullptr;
  Size count = 0, offset = 0;  // `offset` is where those rows begin, in this head's columns.
  float *products = nullptr, *gradients = nullptr;
};

struct Distances {
  const Head& h;
  float* const sums;  // the table's gradient, in the backward pass
  const Tensor& table = h.call.in[TABLE];
  const Size extent = h.position(h.document.keys - 1) - h.position(0);
  Size rows, stride;
  int32_t* row_of;  // by distance, from -extent to extent
  Side queries, keys;

  Distances(const Head& h, float* sums) : h(h), sums(sums) {
    const Size reach = h.call.in[ENTRIES].columns / 2;
    const auto entry = [&](Size distance) {
      return h.call.in[ENTRIES].row<int32_t>()[reach + std::clamp(distance, -reach, reach)];
    };
    const Size lowest = entry(extent);
    rows = entry(-extent) - lowest + 1;
    stride = Head::padded(rows) | 16;  // An odd number of cache lines, so that a column does not evict itself.
    thread_local std::vector<int32_t> lookup;
    lookup.resize(2 * extent + 1);
    row_of = lookup.data() + extent;
    for (Size distance = -extent; distance <= extent; distance++) row_of[distance] = entry(distance) - lowest;

    thread_local std::vector<float> memory;
    memory.resize(std::max<size_t>(memory.size(), (sums ? 2 : 1) * (h.document.queries + h.document.keys) * stride));
    float* free = memory.data();
    const auto side = [&](const float* vectors, Size count, Size first_row) {
      const Size offset = (first_row + lowest) * table.columns + h.column, floats = count * stride;
      const Side made{vectors, count, offset, free, free + floats};
      multiply(count, rows, h.size, {vectors, h.size}, {table.row() + offset, table.columns, true}, free, stride, false);
      free = sums ? std::fill_n(made.gradients, floats, 0.0f) : made.gradients;
      return made;
    };
    const bool has_keys = h.call.numbers[EXTRA], has_queries = h.call.numbers[EXTRA + 1];
    if (has_keys) queries = side(h.q, h.document.queries, 0);
    if (has_queries) keys = side(h.k, h.document.keys, has_keys ? table.rows / 2 : 0);
  }

  // Calls visit(score, product) with their indices. The keys' side goes by strips of keys, which stay in the cache.
  template <bool by_key, class Visit>
  void each(const Tile& tile, Visit visit) const {
    if (!(by_key ? keys : queries).count) return;
    const Size strip = by_key ? 32 : tile.keys, stride = this->stride;
    const int32_t* positions = h.positions;
    for (Size begin = 0; begin < tile.keys; begin += strip)
      for (Size i = 0; i < tile.count; i++) {
        const int32_t* row = row_of - h.position(h.token(tile.first + i));
        const Size end = tile.key + std::min(tile.keys, begin + strip), scores = i * tile.stride - tile.key;
        for (Size key = tile.key + begin; key < end; key++)
          visit(scores + key, (by_key ? key : tile.first + i) * stride + row[positions ? positions[key] : key]);
      }
  }

  // The queries come scaled. The distances' queries do too, so neither side needs a factor here.
  void add(const Tile& tile, float* scores) const {
    each<false>(tile, [scores, from = queries.products](Size score, Size at) { scores[score] += from[at]; });
    each<true>(tile, [scores, from = keys.products](Size score, Size at) { scores[score] += from[at]; });
  }

  void back(const Tile& tile, const float* dscores) const {
    each<false>(tile, [dscores, to = queries.gradients](Size score, Size at) { to[at] += dscores[score]; });
    each<true>(tile, [dscores, to = keys.gradients](Size score, Size at) { to[at] += dscores[score]; });
  }

  void finish(float* dq, float* dk) const {
    for (const auto& [side, to] : {std::pair{queries, dq}, std::pair{keys, dk}}) {
      if (!side.count) continue;
      const Size size = h.size, width = table.columns;
      multiply(side.count, size, rows, {side.gradients, stride}, {table.row() + side.offset, width}, to, size, true);
      multiply(rows, size, side.count, {side.gradients, stride, true}, {side.vectors, size}, sums + side.offset, width,
               true);
    }
  }
};

}  // namespace

// out: result, log totals.
KERNEL(disentangled_attention) {
  const Size heads = call.numbers[HEADS], width = call.out[0].columns;
  const auto documents = find_documents(call);
  const auto columns = find_columns(&call.in[RESULT], width);
  parallel(documents.size() * heads, [&](Size task) {
    const Head h(call, documents[task / heads], task % heads, width / heads, columns);
    if (h.document.queries) attend(h, Distances(h, nullptr));
  });
}

// out: a gradient for each projection, then for the table.
KERNEL(disentangled_attention_backward) {
  const Size heads = call.numbers[HEADS], width = call.in[RESULT].columns, size = call.in[TABLE].size();
  const auto documents = find_documents(call);
  const auto columns = find_columns(&call.in[DRESULT + 1], width);
  // Documents form a fixed number of groups, each with its own sums, so that threads cannot change the rounding.
  const Size count = documents.size(), groups = std::min<Size>(4, count);
  const Scratch sums(groups * size);
  parallel(groups, [&](Size group) { std::fill_n(sums.data + group * size, size, 0.0f); });
  parallel(groups * heads, [&](Size task) {
    for (Size group = task / heads, document = group; document < count; document += groups) {
      const Head h(call, documents[document], task % heads, width / heads, columns);
      attend_backward(h, Distances(h, sums.data + group * size));
    }
  });
  std::fill_n(call.out.back().row(), size, 0.0f);
  add_columns(sums.data, groups, size, call.out.back().row());
}
