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

constexpr int MOST_ROWS = 8;  // of the weights, in a tile for few tokens

// With few tokens, x is transposed in place of the weights: each lane is a token, and the weights are read once, in
// their own order. Each sum has the same terms in the same order as in a panel.
template <int VECTORS>
void multiply_few_tokens(const Tensor& x, const Narrow& matrix, const float* bias, const Tensor& y) {
  constexpr int ROWS = VECTORS < TILE_VECTORS ? MOST_ROWS : TILE_ROWS;
  const Size depth = x.columns, tiles = (y.columns + ROWS - 1) / ROWS;
  const Size threads = std::clamp<Size>(y.columns * depth >> 14, 1, thread_count());
  parallel(threads, [&](Size part) {
    Floats* tokens = thread_vectors(depth * VECTORS + (ROWS * depth + LANES - 1) / LANES);
    float* widened = reinterpret_cast<float*>(tokens + depth * VECTORS);
    for (int v = 0; v < VECTORS; v++)
      columns_to_vectors(x.row(v * LANES), depth, x.rows - v * LANES, depth, tokens + v, VECTORS, [] {});
    for (Size tile = tiles * part / threads; tile < tiles * (part + 1) / threads; tile++) {
      const Size first = std::min(tile * ROWS, y.columns - ROWS);  // The last tile may overlap the one before.
      const float* weights = matrix.format == Narrow::FLOAT32 ? matrix.words.row(first) : widened;
      if (weights == widened) matrix.widen(first, first + ROWS, widened);
      const Size bytes = 4 * ROWS * matrix.words.columns;
      Ahead ahead{reinterpret_cast<const char*>(matrix.words.row(first + ROWS)), bytes / depth};
      Floats sums[ROWS][VECTORS];
      UNROLLED for (int i = 0; i < ROWS; i++)
        UNROLLED for (int v = 0; v < VECTORS; v++) sums[i][v] = Floats{} + (bias ? bias[first + i] : 0);
      add_products(sums, weights, depth, 1, tokens, depth, [&] { ahead.next(); });
      float results[ROWS][VECTORS * LANES];
      UNROLLED for (int i = 0; i < ROWS; i++)
        UNROLLED for (int v = 0; v < VECTORS; v++) store(results[i] + v * LANES, sums[i][v]);
      for (Size token = 0; token < x.rows; token++)
        for (Size i = tile * ROWS - first; i < ROWS; i++) y.row(token)[first + i] = results[i][token];
    }
  });
}

}  // namespace

// in: words, scales or none, biases or none, x, a bias or none. numbers: the format, which may be FLOAT32.
KERNEL(panel_product) {
  const Narrow matrix(call);
  const Tensor &x = call.in[3], &y = call.out[0];
  // Eight idle lanes cost about as much as transposing the weights.
  const bool few = x.rows <= LANES || (x.rows <= TILE_COLUMNS && (-x.rows & (LANES - 1)) < 8);
  if (few && x.size() && y.columns >= MOST_ROWS)
    return with_constant<TILE_VECTORS>((x.rows + LANES - 1) / LANES, [&](auto vectors) {
      multiply_few_tokens<vectors()>(x, matrix, call.in[4].row(), y);
    });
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
