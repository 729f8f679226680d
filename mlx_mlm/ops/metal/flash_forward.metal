// Attention's forward pass, with the softmax kept up to date tile by tile. A threadgroup owns 32 queries; see flash.h.
// Query i sees the keys from low[i] to before high[i], and neither bound ever decreases with i.
// With RANKS, it sees only those whose rank is at most its own. If there are none, its result is zero.
// It writes the result, and for the backward pass the base-2 logarithm of each softmax's denominator.

threadgroup T key_tile[mlm::TILE * mlm::TILE_STRIDE];
threadgroup T value_tile[mlm::TILE * mlm::TILE_STRIDE];

const int lane = int(thread_index_in_simdgroup);
const int member = int(simdgroup_index_in_threadgroup) * mlm::LANES + lane;
const int head = int(threadgroup_position_in_grid.y);
const int count = queries_shape[0];
const int first = int(threadgroup_position_in_grid.x) * mlm::TILE;
const int own = first + int(simdgroup_index_in_threadgroup) * mlm::SIDE + mlm::fragment_row(lane);
// Every lane must take part in each product, so those past the end repeat the last query, and write nothing.
const int query = metal::min(own, count - 1);
const int column = mlm::fragment_column(lane);
const int begin = low[query];
const int end = high[query];
const int last = high[metal::min(first + mlm::TILE, count) - 1];
const int rank = RANKS ? query_ranks[query] : 0;
const uint seed = DROPOUT ? mlm::head_seed(seeds[query], head, start[query]) : 0u;

float2 owned[mlm::HEAD_PARTS];
float2 sums[mlm::HEAD_PARTS];
mlm::load_owned<ROTARY>(
    owned, queries + mlm::offset_of(query, queries_shape[1], head * mlm::HEAD),
    rotations + (ROTARY ? query_positions[query] * mlm::HEAD : 0), column);
mlm::clear(sums);
float peak = -FLT_MAX;
float total = 0.0f;  // of this lane's columns

for (int tile = low[first]; tile < last; tile += mlm::TILE) {
  // Rows past the end repeat the last key, with a weight of zero.
  const int copied = metal::min(tile + mlm::tile_row(member), last - 1);
  threadgroup_barrier(mem_flags::mem_threadgroup);
  mlm::fill_tile<ROTARY>(
      key_tile, keys + mlm::offset_of(copied, keys_shape[1], key_column + head * mlm::HEAD),
      rotations + (ROTARY ? key_positions[copied] * mlm::HEAD : 0), member);
  mlm::fill_tile<false>(
      value_tile, values + mlm::offset_of(copied, values_shape[1], value_column + head * mlm::HEAD), rotations, member);
  threadgroup_barrier(mem_flags::mem_threadgroup);

  float2 scores[mlm::TILE_PARTS];
  const float before = peak;
  MLM_UNROLL
  for (int part = 0; part < mlm::TILE_PARTS; part++) {
    scores[part] = mlm::inner_products(owned, key_tile, part, lane) * (mlm::SCALE * mlm::LOG2_E);
    MLM_UNROLL
    for (int i = 0; i < 2; i++) {
      const int key = tile + part * mlm::SIDE + column + i;
      const bool seen = key >= begin && key < end && (!RANKS || key_ranks[key] <= rank);
      peak = seen ? metal::max(peak, scores[part][i]) : peak;
    }
  }
  peak = mlm::row_max(peak);
  const float shrink = mlm::power_of_two(before - peak);
  total *= shrink;
  MLM_UNROLL
  for (int part = 0; part < mlm::HEAD_PARTS; part++) {
    sums[part] = sums[part] * shrink;
  }

  MLM_UNROLL
  for (int part = 0; part < mlm::TILE_PARTS; part++) {
    float2 weights = float2(0.0f, 0.0f);
    MLM_UNROLL
    for (int i = 0; i < 2; i++) {
      const int key = tile + part * mlm::SIDE + column + i;
      const bool seen = key >= begin && key < end && (!RANKS || key_ranks[key] <= rank);
      const float power = seen ? mlm::power_of_two(scores[part][i] - peak) : 0.0f;
      total += power;
      weights[i] = DROPOUT ? power * mlm::dropout_factor(seed, key, threshold, kept_scale) : power;
    }
    mlm::add_weighted(sums, weights, value_tile, part, lane);
  }
}

total = mlm::row_sum(total);
if (own < count) {
  total = RANKS && total == 0.0f ? 1.0f : total;
  const float share = 1.0f / total;
  MLM_UNROLL
  for (int part = 0; part < mlm::HEAD_PARTS; part++) {
    sums[part] = sums[part] * share;
  }
  mlm::store_owned<false>(sums, result + mlm::offset_of(query, width, head * mlm::HEAD), rotations, column);
  if (column == 0) {
    log_totals[mlm::offset_of(head, count, query)] = peak + metal::precise::log2(total);
  }
}
