// The second half of attention's backward pass: the gradients of the keys and values. Here a threadgroup owns 32 keys
// and loops over queries, so scores are transposed, and no two threadgroups add to the same address.
// Key i is seen by the queries from low[i] to before high[i], which may be none.
// With RANKS, it is seen only by those whose rank is at least its own.

threadgroup T query_tile[mlm::TILE * mlm::TILE_STRIDE];
threadgroup T dresult_tile[mlm::TILE * mlm::TILE_STRIDE];
threadgroup float tile_log_totals[mlm::TILE];
threadgroup float tile_means[mlm::TILE];
threadgroup uint tile_seeds[mlm::TILE];

const int lane = int(thread_index_in_simdgroup);
const int member = int(simdgroup_index_in_threadgroup) * mlm::LANES + lane;
const int head = int(threadgroup_position_in_grid.y);
const int count = keys_shape[0];
const int first = int(threadgroup_position_in_grid.x) * mlm::TILE;
const int own = first + int(simdgroup_index_in_threadgroup) * mlm::SIDE + mlm::fragment_row(lane);
const int key = metal::min(own, count - 1);
const int column = mlm::fragment_column(lane);
const int begin = low[key];
const int end = high[key];
const int last = high[metal::min(first + mlm::TILE, count) - 1];
const int rank = RANKS ? key_ranks[key] : 0;
const device float* own_rotations = rotations + (ROTARY ? key_positions[key] * mlm::HEAD : 0);

float2 own_keys[mlm::HEAD_PARTS];
float2 own_values[mlm::HEAD_PARTS];
float2 key_sums[mlm::HEAD_PARTS];
float2 value_sums[mlm::HEAD_PARTS];
mlm::load_owned<ROTARY>(
    own_keys, keys + mlm::offset_of(key, keys_shape[1], key_column + head * mlm::HEAD), own_rotations, column);
mlm::load_owned<false>(
    own_values, values + mlm::offset_of(key, values_shape[1], value_column + head * mlm::HEAD), rotations, column);
mlm::clear(key_sums);
mlm::clear(value_sums);

for (int tile = low[first]; tile < last; tile += mlm::TILE) {
  const int copied = metal::min(tile + mlm::tile_row(member), last - 1);
  threadgroup_barrier(mem_flags::mem_threadgroup);
  mlm::fill_tile<ROTARY>(
      query_tile, queries + mlm::offset_of(copied, queries_shape[1], head * mlm::HEAD),
      rotations + (ROTARY ? query_positions[copied] * mlm::HEAD : 0), member);
  mlm::fill_tile<false>(dresult_tile, dresult + mlm::offset_of(copied, width, head * mlm::HEAD), rotations, member);
  if ((member & 3) == 0) {
    tile_log_totals[mlm::tile_row(member)] = log_totals[mlm::offset_of(head, queries_shape[0], copied)];
    tile_means[mlm::tile_row(member)] = means[mlm::offset_of(head, queries_shape[0], copied)];
    tile_seeds[mlm::tile_row(member)] = DROPOUT ? mlm::head_seed(seeds[copied], head, start[copied]) : 0u;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  MLM_UNROLL
  for (int part = 0; part < mlm::TILE_PARTS; part++) {
    const float2 scores = mlm::inner_products(own_keys, query_tile, part, lane) * (mlm::SCALE * mlm::LOG2_E);
    const float2 dweights = mlm::inner_products(own_values, dresult_tile, part, lane);
    float2 weights = float2(0.0f, 0.0f);
    float2 dscores = float2(0.0f, 0.0f);
    MLM_UNROLL
    for (int i = 0; i < 2; i++) {
      const int row = part * mlm::SIDE + column + i;
      const bool seen = tile + row >= begin && tile + row < end && (!RANKS || rank <= query_ranks[tile + row]);
      const float factor = DROPOUT ? mlm::dropout_factor(tile_seeds[row], key, threshold, kept_scale) : 1.0f;
      const float weight = mlm::power_of_two(scores[i] - tile_log_totals[row]);
      weights[i] = seen ? weight * factor : 0.0f;
      dscores[i] = seen ? mlm::SCALE * weight * (factor * dweights[i] - tile_means[row]) : 0.0f;
    }
    mlm::add_weighted(value_sums, weights, dresult_tile, part, lane);
    mlm::add_weighted(key_sums, dscores, query_tile, part, lane);
  }
}

if (own < count) {
  const size_t offset = mlm::offset_of(key, width, head * mlm::HEAD);
  mlm::store_owned<ROTARY>(key_sums, dkeys + offset, own_rotations, column);
  mlm::store_owned<false>(value_sums, dvalues + offset, rotations, column);
}
