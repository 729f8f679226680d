// A linear layer for inference, in float32. A row of the result does not depend on the other rows, even in rounding.
#include "narrow.h"
#include "panels.h"

namespace {

template <int ROWS>
__attribute__((noinline)) void multiply_tile(const float* x, Size stride, const Floats* weights, Size depth,
                                             const Sums& place, Ahead ahead) {
  Floats sums[ROWS][TILE_VECTORS];
  place.read(sums);
  add_products(sums, x, stride, 1, weights, depth, [&] { ahead.next(); });
  place.write(sums);
}

}  // namespace

// in: words, scales or none, biases or none, x, a bias or none. numbers: the format, which may be FLOAT32.
KERNEL(panel_product) {
  const Narrow matrix(call);
  const Tensor &x = call.in[3], &y = call.out[0];
  const bool narrow = matrix.format != Narrow::FLOAT32;
  each_panel(y, x.columns, [&](const Panel& panel) {
    Floats* transposed = thread_vectors((BLOCK_WORDS + narrow * x.columns) * TILE_VECTORS);
    float* weights = matrix.words.row(panel.left);
    if (narrow) {
      weights = reinterpret_cast<float*>(transposed + BLOCK_WORDS * TILE_VECTORS);
      matrix.widen(panel.left, panel.left + panel.columns, weights);
    }
    Fetcher fetcher(matrix.words, panel, x.columns);
    for (Size first = 0; first < x.columns; first += BLOCK_WORDS) {
      const Size depth = std::min(BLOCK_WORDS, x.columns - first);
      transpose_panel(weights + first, x.columns, panel.columns, depth, transposed, TILE_VECTORS,
                      [&] { fetcher.after_square(); });
      each_tile(y, panel, call.in[4].row(), first > 0, [&](auto rows, Size row, const Sums& sums) {
        multiply_tile<rows()>(x.row(row) + first, x.columns, transposed, depth, sums, fetcher.for_tile(depth));
      });
    }
  });
}
