// Matrix products. Without AVX-512, OpenBLAS does the arithmetic. The threads are always ours, so that two pools never
// compete for the cores.
#include <string_view>

#include "kernel.h"

extern "C" void scipy_cblas_sgemm(int, int, int, int, int, int, float, const float*, int, const float*, int, float,
                                  float*, int);
extern "C" const char* scipy_openblas_get_corename();

bool may_use_avx512() {
  static const std::string_view core = scipy_openblas_get_corename();
  static const bool allowed = core == "SkylakeX" || core == "Cooperlake" || core == "SapphireRapids";
  return allowed && multiply_with_avx512;
}

void multiply(Size m, Size n, Size k, View a, View b, float* c, Size stride, bool add) {
  if (m > 0 && n > 0 && k > 0 && may_use_avx512()) return multiply_alone_with_avx512(m, n, k, a, b, c, stride, add);
  constexpr int row_major = 101, no_transpose = 111;
  if (m > 0 && n > 0)
    scipy_cblas_sgemm(row_major, no_transpose + a.transposed, no_transpose + b.transposed, m, n, k, 1, a.data,
                      std::max<Size>(1, a.stride), b.data, std::max<Size>(1, b.stride), add, c, stride);
}

void multiply_in_parallel(Size m, Size n, Size k, View a, View b, float* c, bool add, const float* bias) {
  if (products_in_bfloat16 && m && n && k) return multiply_in_bfloat16(m, n, k, a, b, c, add, bias);
  if (m * n * k >> 20 && may_use_avx512()) return multiply_with_avx512(m, n, k, a, b, c, add, bias);
  // A tile for each thread, as square as can be, since a thread packs all the rows and columns that its tile meets.
  const Size tiles = std::clamp<Size>(m * n * k >> 19, 1, thread_count());
  Size down = 1;
  for (Size tried = 2; tried <= tiles; tried++)
    if (tiles % tried == 0 && m / tried + n * tried / tiles <= m / down + n * down / tiles) down = tried;
  const Size across = tiles / down;
  const auto edge = [](Size size, Size index, Size parts) { return std::min(size, (size * index / parts + 15) & -16); };

  parallel(tiles, [&](Size tile) {
    const Size top = edge(m, tile / across, down), bottom = edge(m, tile / across + 1, down);
    const Size left = edge(n, tile % across, across), right = edge(n, tile % across + 1, across);
    if (bias && !add)
      for (Size row = top; row < bottom; row++) std::copy(bias + left, bias + right, c + row * n + left);
    multiply(bottom - top, right - left, k, {a.data + top * (a.transposed ? 1 : a.stride), a.stride, a.transposed},
             {b.data + left * (b.transposed ? b.stride : 1), b.stride, b.transposed}, c + top * n + left, n,
             add || bias);
  });
}

void add_columns(const float* x, Size rows, Size columns, float* sums) {
  const Size step = std::clamp<Size>((columns / thread_count() + 15) & -16, 16, 4096);
  parallel((columns + step - 1) / step, [&](Size task) {
    const Size begin = task * step, count = std::min(step, columns - begin);
    float own[4096];  // Neighbouring threads would share a cache line of sums.
    std::copy_n(sums + begin, count, own);
    for (Size row = 0; row < rows; row++)
      for (Size i = 0; i < count; i++) own[i] += x[row * columns + begin + i];
    std::copy_n(own, count, sums + begin);
  });
}

// in: a, b, bias or none. numbers: whether a is transposed, whether b is.
KERNEL(product) {
  const Tensor &a = call.in[0], &b = call.in[1], &c = call.out[0];
  const bool transpose_a = call.numbers[0], transpose_b = call.numbers[1];
  multiply_in_parallel(c.rows, c.columns, transpose_a ? a.rows : a.columns, {a.row(), a.columns, transpose_a},
                       {b.row(), b.columns, transpose_b}, c.row(), false, call.in[2].row());
}

KERNEL(column_sums) {
  const Tensor &x = call.in[0], &sums = call.out[0];
  std::fill_n(sums.row(), x.columns, 0.0f);
  add_columns(x.row(), x.rows, x.columns, sums.row());
}
