// Attention, with or without a bias for each distance: TABLE is (heads, 2 * reach + 1).
#include "attention.h"

namespace {

struct Bias {
  const Head& h;
  float* sums = nullptr;  // the gradient of this head's row of the table, from this document alone

  // Calls far(begin, end, entry) for the keys beyond reach on each side, and near(begin, end, shift) for the rest,
  // whose entries are their positions plus the shift.
  template <class Far, class Near>
  void split(const Tile& tile, Size i, Far far, Near near) const {
    const Size reach = h.call.in[TABLE].columns / 2, position = h.position(h.token(tile.first + i));
    const Size begin = std::clamp<Size>(h.before(position - reach) - tile.key, 0, tile.keys);
    const Size end = std::clamp<Size>(h.before(position + reach + 1) - tile.key, 0, tile.keys);
    far(0, begin, 0);
    near(begin, end, reach - position);
    far(end, tile.keys, 2 * reach);
  }

  void add(const Tile& tile, float* scores) const {
    const float* table = h.call.in[TABLE].row(h.head);
    for (Size i = 0; table && i < tile.count; i++) {
      float* row = scores + i * tile.stride;
      const auto far = [&](Size begin, Size end, Size entry) {
        const float bias = table[entry];
        for (Size j = begin; j < end; j++) row[j] += bias;
      };
      split(tile, i, far, [&](Size begin, Size end, Size shift) {
        for (Size j = begin; j < end; j++) row[j] += table[h.position(tile.key + j) + shift];
      });
    }
  }

  void back(const Tile& tile, const float* dscores) const {
    for (Size i = 0; sums && i < tile.count; i++) {
      const float* row = dscores + i * tile.stride;
      const auto far = [&](Size begin, Size end, Size entry) {
        float sum = 0;
#pragma omp simd reduction(+ : sum)
        for (Size j = begin; j < end; j++) sum += row[j];
        sums[entry] += sum;
      };
      split(tile, i, far, [&](Size begin, Size end, Size shift) {
        for (Size j = begin; j < end; j++) sums[h.position(tile.key + j) + shift] += row[j];
      });
    }
  }

  void finish(float*, float*) const {}
};

// In cross-attention, some queries have no keys and some keys have no queries. Their outputs must still be zero.
void clear_if_cross(const Call& call) {
  if (call.in[SOURCE_KEYS].data)
    for (const Tensor& out : call.out) std::fill_n(out.row(), out.size(), 0.0f);
}

}  // namespace

// out: result, log totals.
KERNEL(attention) {
  clear_if_cross(call);
  const Size heads = call.numbers[HEADS], width = call.out[0].columns;
  const auto documents = find_documents(call);
  const auto columns = find_columns(&call.in[RESULT], width);
  parallel(documents.size() * heads, [&](Size task) {
    const Head h(call, documents[task / heads], task % heads, width / heads, columns);
    attend(h, Bias{h});
  });
}

// out: a gradient for each projection, then for the table if there is one.
KERNEL(attention_backward) {
  clear_if_cross(call);
  const Size heads = call.numbers[HEADS], width = call.in[RESULT].columns;
  const auto documents = find_documents(call);
  const auto columns = find_columns(&call.in[DRESULT + 1], width);
  // Each document has its own sums, added in order below, so that threads cannot change the rounding. A document of
  // one key, such as padding, needs none: that key gets all the weight whatever its bias.
  const Tensor& table = call.in[TABLE];
  const Size biased = table.data ? std::ranges::count_if(documents, [](auto& d) { return d.keys > 1; }) : 0;
  std::vector<float> sums(biased * table.size());
  parallel(documents.size() * heads, [&](Size task) {
    const Head h(call, documents[task / heads], task % heads, width / heads, columns);
    attend_backward(h, Bias{h, task < biased * heads ? &sums[task * table.columns] : nullptr});
  });
  if (!table.data) return;
  std::fill_n(call.out.back().row(), table.size(), 0.0f);
  add_columns(sums.data(), biased, table.size(), call.out.back().row());
}
