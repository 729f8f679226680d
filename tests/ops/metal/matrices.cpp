// The product of 8 x 8 matrices whose elements are spread over the lanes of a SIMD group.
#include "runtime.h"

namespace {
constexpr int bit(int lane, int place) { return lane >> place & 1; }

// A lane holds two neighbouring elements of a row. Apple does not specify which, so test_steel.py holds this layout
// to the one that MLX's own attention relies on.
constexpr int row_of(int lane) { return 4 * bit(lane, 4) + 2 * bit(lane, 2) + bit(lane, 1); }
constexpr int column_of(int lane) { return 4 * bit(lane, 3) + 2 * bit(lane, 0); }
}  // namespace

void emulator::multiply_matrices(void** operands) {
  float a[8][8], b[8][8], product[8][8] = {};
#pragma GCC unroll 32
  for (int lane = 0; lane < LANES; lane++) {
    const auto& given = *static_cast<MatrixOperands*>(operands[lane]);
    for (int i = 0; i < 2; i++) {
      a[row_of(lane)][column_of(lane) + i] = given.a[i];
      b[row_of(lane)][column_of(lane) + i] = given.b[i];
    }
  }
  for (int row = 0; row < 8; row++) {
    for (int inner = 0; inner < 8; inner++) {
      for (int column = 0; column < 8; column++) product[row][column] += a[row][inner] * b[inner][column];
    }
  }
#pragma GCC unroll 32
  for (int lane = 0; lane < LANES; lane++) {
    auto& given = *static_cast<MatrixOperands*>(operands[lane]);
    for (int i = 0; i < 2; i++) given.c[i] += product[row_of(lane)][column_of(lane) + i];
  }
}
