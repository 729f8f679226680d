// What the three kernels of flash attention share.
//
// A threadgroup of four SIMD groups owns 32 tokens of one head, and keeps their vectors in registers. If those are
// queries it loops over the keys, and vice versa, in tiles of 32 that it copies to threadgroup memory. A SIMD group
// owns 8 tokens, and works on fragments: matrices of 8 x 8, of which each lane holds two neighbours in one row.

#include <metal_simdgroup_matrix>

namespace mlm {

constant constexpr int HEAD = 64;
constant constexpr int HALF_HEAD = HEAD / 2;
constant constexpr int TILE = 32;
constant constexpr int SIDE = 8;                   // of a fragment
constant constexpr int HEAD_PARTS = HEAD / SIDE;   // fragments along a head
constant constexpr int TILE_PARTS = TILE / SIDE;   // fragments along a tile
constant constexpr int TILE_STRIDE = HEAD + SIDE;  // The padding spreads a column over the memory's banks.
constant constexpr float SCALE = 0.125f;           // 1 / sqrt(HEAD)

// Where a lane's two elements lie in a fragment. Apple does not document this. MLX's own kernels rely on it, and the
// self-check would show a GPU on which it differs.
inline int fragment_row(int lane) { return ((lane >> 4) << 2) + ((lane >> 1) & 3); }
inline int fragment_column(int lane) { return (((lane >> 3) & 1) << 2) + ((lane & 1) << 1); }

// Over the four lanes that hold a row of a fragment.
inline float row_sum(float value) {
  value += metal::simd_shuffle_xor(value, ushort(1));
  return value + metal::simd_shuffle_xor(value, ushort(8));
}

inline float row_max(float value) {
  value = metal::max(value, metal::simd_shuffle_xor(value, ushort(1)));
  return metal::max(value, metal::simd_shuffle_xor(value, ushort(8)));
}

// a @ b + c, of fragments.
inline float2 multiply_add(float2 a, float2 b, float2 c) {
  metal::simdgroup_matrix<float, 8, 8> left;
  metal::simdgroup_matrix<float, 8, 8> right;
  metal::simdgroup_matrix<float, 8, 8> added;
  metal::simdgroup_matrix<float, 8, 8> result;
  reinterpret_cast<thread float2&>(left.thread_elements()) = a;
  reinterpret_cast<thread float2&>(right.thread_elements()) = b;
  reinterpret_cast<thread float2&>(added.thread_elements()) = c;
  metal::simdgroup_multiply_accumulate(result, left, right, added);
  return reinterpret_cast<thread float2&>(result.thread_elements());
}

// Elements i and i + 32 of a head are rotated together. `rotations` is one position's cosines, then its sines.
inline float2 rotated(float first, float second, const device float* rotations, int i, float direction) {
  const float cosine = rotations[i];
  const float sine = direction * rotations[HALF_HEAD + i];
  return float2(first * cosine - second * sine, second * cosine + first * sine);
}

// A lane's part of one token's vector. It is rounded to T after the rotation, as in a tile, so that all three kernels
// compute the same scores.
template <bool ROTARY, typename T>
inline void load_owned(thread float2* parts, const device T* values, const device float* rotations, int column) {
  MLM_UNROLL
  for (int part = 0; part < HEAD_PARTS / 2; part++) {
    const int i = part * SIDE + column;
    float2 left = float2(float(values[i]), float(values[HALF_HEAD + i]));
    float2 right = float2(float(values[i + 1]), float(values[HALF_HEAD + i + 1]));
    if (ROTARY) {
      left = rotated(left.x, left.y, rotations, i, 1.0f);
      right = rotated(right.x, right.y, rotations, i + 1, 1.0f);
    }
    parts[part] = float2(float(T(left.x)), float(T(right.x)));
    parts[HEAD_PARTS / 2 + part] = float2(float(T(left.y)), float(T(right.y)));
  }
}

// The reverse: undoes the rotation of a lane's part, and writes it.
template <bool ROTARY, typename T>
inline void store_owned(const thread float2* parts, device T* values, const device float* rotations, int column) {
  MLM_UNROLL
  for (int part = 0; part < HEAD_PARTS / 2; part++) {
    const int i = part * SIDE + column;
    float2 left = float2(parts[part].x, parts[HEAD_PARTS / 2 + part].x);
    float2 right = float2(parts[part].y, parts[HEAD_PARTS / 2 + part].y);
    if (ROTARY) {
      left = rotated(left.x, left.y, rotations, i, -1.0f);
      right = rotated(right.x, right.y, rotations, i + 1, -1.0f);
    }
    values[i] = T(left.x);
    values[i + 1] = T(right.x);
    values[HALF_HEAD + i] = T(left.y);
    values[HALF_HEAD + i + 1] = T(right.y);
  }
}

inline void clear(thread float2* parts) {
  MLM_UNROLL
  for (int part = 0; part < HEAD_PARTS; part++) {
    parts[part] = float2(0.0f, 0.0f);
  }
}

// Four threads copy one token's vector to a row of the tile. `member` is a thread's number in the threadgroup.
inline int tile_row(int member) { return member >> 2; }

template <bool ROTARY, typename T>
inline void fill_tile(threadgroup T* tile, const device T* values, const device float* rotations, int member) {
  MLM_UNROLL
  for (int step = 0; step < SIDE; step++) {
    const int i = (member & 3) * SIDE + step;
    float2 pair = float2(float(values[i]), float(values[HALF_HEAD + i]));
    if (ROTARY) {
      pair = rotated(pair.x, pair.y, rotations, i, 1.0f);
    }
    tile[tile_row(member) * TILE_STRIDE + i] = T(pair.x);
    tile[tile_row(member) * TILE_STRIDE + HALF_HEAD + i] = T(pair.y);
  }
}

// The fragment of inner products between the owned vectors and vectors 8 * part to 8 * part + 7 of the tile.
template <typename T>
inline float2 inner_products(const thread float2* owned, const threadgroup T* tile, int part, int lane) {
  const int first = (part * SIDE + fragment_column(lane)) * TILE_STRIDE + fragment_row(lane);
  float2 sums = float2(0.0f, 0.0f);
  MLM_UNROLL
  for (int i = 0; i < HEAD_PARTS; i++) {
    const float2 other = float2(float(tile[first + i * SIDE]), float(tile[first + TILE_STRIDE + i * SIDE]));
    sums = multiply_add(owned[i], other, sums);
  }
  return sums;
}

// Adds the same eight vectors of the tile to `sums`, weighted by a fragment.
template <typename T>
inline void add_weighted(thread float2* sums, float2 weights, const threadgroup T* tile, int part, int lane) {
  const int first = (part * SIDE + fragment_row(lane)) * TILE_STRIDE + fragment_column(lane);
  MLM_UNROLL
  for (int i = 0; i < HEAD_PARTS; i++) {
    const float2 other = float2(float(tile[first + i * SIDE]), float(tile[first + i * SIDE + 1]));
    sums[i] = multiply_add(weights, other, sums[i]);
  }
}

// The offset of a token's vector, in an array whose rows have `stride` columns.
inline size_t offset_of(int token, int stride, int column) { return size_t(token) * size_t(stride) + size_t(column); }

}  // namespace mlm
