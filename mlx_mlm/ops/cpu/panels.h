// How the products of inference are divided. A panel is TILE_COLUMNS rows of a weight matrix. It is transposed in
// cache just before it is used, at the cost of about five tokens, so no packed copy of the weights is ever kept.
#pragma once

#include "lanes.h"

namespace {

constexpr Size LINE = 64;          // bytes
constexpr Size BLOCK_ROWS = 576;   // of x, for which a panel is transposed once
constexpr Size BLOCK_WORDS = 768;  // of a panel's rows at a time, so that it stays in the second-level cache

// The part of y that one panel gives for one block of rows.
struct Panel {
  Size top, bottom, left, columns;
};

// Calls visit(panel) on all threads. A thread takes neighbouring panels, so it knows which weights it needs next.
template <class Visit>
void each_panel(const Tensor& y, Size words, Visit visit) {
  if (!y.size()) return;
  const Size panels = (y.columns + TILE_COLUMNS - 1) / TILE_COLUMNS, tiles = (y.rows + TILE_ROWS - 1) / TILE_ROWS;
  const Size threads = std::clamp<Size>((y.rows + 8) * y.columns * words >> 18, 1, thread_count());
  const Size across = std::min(panels, threads);
  const Size down = std::max((y.rows + BLOCK_ROWS - 1) / BLOCK_ROWS, threads / across);
  const auto edge = [&](Size block) { return std::min(y.rows, tiles * block / down * TILE_ROWS); };
  parallel(down * across, [&](Size task) {
    const Size top = edge(task / across), bottom = edge(task / across + 1), part = task % across;
    for (Size panel = panels * part / across; top < bottom && panel < panels * (part + 1) / across; panel++) {
      const Size left = panel * TILE_COLUMNS;
      visit(Panel{top, bottom, left, std::min<Size>(TILE_COLUMNS, y.columns - left)});
    }
  });
}

// Fetches the next panel's weights while this one is transposed and used, so that memory is busy all the time.
// The tiles ask for one cache line in each step. With few tokens that is not enough, and the rest comes earlier.
class Fetcher {
 public:
  // Each row of the panel has `words` elements, once it is widened.
  Fetcher(const Tensor& weights, const Panel& panel, Size words) {
    const Size next = panel.left + panel.columns, rows = std::min<Size>(TILE_COLUMNS, weights.rows - next);
    const Size bytes = 4 * rows * weights.columns, tiles = (panel.bottom - panel.top + TILE_ROWS - 1) / TILE_ROWS;
    const Size squares = std::max<Size>(1, TILE_VECTORS * words / LANES);
    ahead_ = {reinterpret_cast<const char*>(weights.row(next)), LINE};
    end_ = ahead_.line + bytes;
    for_each_square_ = std::max<Size>(0, bytes / LINE - tiles * words) / squares;
  }

  void after_square() {
    for (Size i = 0; i < for_each_square_; i++) ahead_.next();
  }

  Ahead for_tile(Size steps) {
    if (ahead_.line >= end_) return {end_ - 1, 0};
    return {std::exchange(ahead_.line, ahead_.line + steps * LINE), LINE};
  }

 private:
  Ahead ahead_;
  const char* end_;
  Size for_each_square_;
};

// `count` elements of each of a panel's rows, as TILE_VECTORS vectors for each element, which are `step` apart.
template <class Between>
void transpose_panel(const float* from, Size stride, Size rows, Size count, Floats* to, Size step, Between between) {
  for (int v = 0; v < TILE_VECTORS; v++)
    columns_to_vectors(from + v * LANES * stride, stride, rows - v * LANES, count, to + v, step, between);
}

// Where a tile's sums start from, and where they go. Rows are a stride apart, which is 0 for a bias.
struct Sums {
  const float* from;
  Size from_stride;
  float* to;
  Size to_stride;

  template <int ROWS>
  __attribute__((always_inline)) void read(Floats (&sums)[ROWS][TILE_VECTORS]) const {
    UNROLLED for (int i = 0; i < ROWS; i++)
      UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
        sums[i][v] = load(from + i * from_stride + v * LANES);
        __builtin_prefetch(to + i * to_stride + v * LANES, 1);
      }
  }

  template <int ROWS>
  __attribute__((always_inline)) void write(const Floats (&sums)[ROWS][TILE_VECTORS]) const {
    const Sums copy = *this;  // As far as the compiler knows, each store could change the original.
    UNROLLED for (int i = 0; i < ROWS; i++)
      UNROLLED for (int v = 0; v < TILE_VECTORS; v++) store(copy.to + i * copy.to_stride + v * LANES, sums[i][v]);
  }
};

// Calls multiply(constant number of rows, first row, sums) for each tile of a panel. The sums start from the bias,
// which may be null, or if `add` from what y holds.
template <class Multiply>
void each_tile(const Tensor& y, const Panel& panel, const float* bias, bool add, Multiply multiply) {
  float start[TILE_COLUMNS] = {}, narrow[TILE_ROWS * TILE_COLUMNS] = {};  // for a last panel of fewer columns
  if (bias) std::copy_n(bias + panel.left, panel.columns, start);
  const bool whole = panel.columns == TILE_COLUMNS;
  for (Size row = panel.top; row < panel.bottom; row += TILE_ROWS) {
    const Size rows = std::min<Size>(TILE_ROWS, panel.bottom - row), stride = whole ? y.columns : TILE_COLUMNS;
    float* to = whole ? y.row(row) + panel.left : narrow;
    for (Size i = 0; !whole && add && i < rows; i++)
      std::copy_n(y.row(row + i) + panel.left, panel.columns, narrow + i * stride);
    const Sums sums{add ? to : start, add ? stride : 0, to, stride};
    with_constant<TILE_ROWS>(rows, [&](auto constant) { multiply(constant, row, sums); });
    for (Size i = 0; !whole && i < rows; i++)
      std::copy_n(narrow + i * stride, panel.columns, y.row(row + i) + panel.left);
  }
}

}  // namespace
