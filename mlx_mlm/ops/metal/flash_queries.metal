// The first half of attention's backward pass: the gradient of the queries. It loops as flash_forward.metal does.
// It also writes, for flash_keys.metal, the mean of each query's gradient of weights under its softmax.

threadgroup T key_tile[mlm::TILE * mlm::TILE_STRIDE];
threadgroup T value_tile[mlm::TILE * mlm::TILE_STRIDE];

const int lane = int(thread_index_in_simdgroup);
const int member = int(simdgroup_index_in_threadgroup) * mlm::LANES + lane;
const int head = int(threadgroup_position_in_grid.y);
const int count = queries_shape[0];
const int first = int(threadgroup_position_in_grid.x) * mlm::TILE;
const int own = first + int(simdgroup_index_in_threadgroup) * mlm::SIDE + mlm::fragment_row(lane);
const int query = metal::min(own, count - 1);
const int column = mlm::fragment_column(lane);
const int begin = low[query];
const int end = high[query];
const int last = high[metal::min(first + mlm::TILE, count) - 1];
const int rank = RANKS ? query_ranks[query] : 0;
const uint seed = DROPOUT ? mlm::head_seed(seeds[query], head, start[query]) : 0u;
const float log_total = log_totals[mlm::offset_of(head, count, query)];
const size_t offset = mlm::offset_of(query, width, head * mlm::HEAD);
const device float* own_rotations = rotations + (ROTARY ? query_positions[query] * mlm::HEAD : 0);

// That mean is the inner product of the result and its gradient, with dropout too.
float2 owned[mlm::HEAD_PARTS];
float2 grads[mlm::HEAD_PARTS];
mlm::load_owned<false>(owned, result + offset, rotations, column);
mlm::load_owned<false>(grads, dresult + offset, rotations, column);
float mean = 0.0f;
MLM_UNROLL
for (int part = 0; part < mlm::HEAD_PARTS; part++) {
  mean += owned[part].x * grads[part].x + owned[part].y * grads[part].y;
}
mean = mlm::row_sum(mean);

float2 sums[mlm::HEAD_PARTS];
mlm::load_owned<ROTARY>(
    owned, queries + mlm::offset_of(query, queries_shape[1], head * mlm::HEAD), own_rotations, column);
mlm::clear(sums);

for (int tile = low[first]; tile < last; tile += mlm::TILE) {
  const int copied = metal::min(tile + mlm::tile_row(member), last - 1);
  threadgroup_barrier(mem_flags::mem_threadgroup);
  mlm::fill_tile<ROTARY>(
      key_tile, keys + mlm::offset_of(copied, keys_shape[1], key_column + head * mlm::HEAD),
      rotations + (ROTARY ? key_positions[copied] * mlm::HEAD : 0), member);
  mlm::fill_tile<false>(
      value_tile, values + mlm::offset_of(copied, values_shape[1], value_column + head * mlm::HEAD), rotations, member);
  threadgroup_barrier(mem_flags::mem_threadgroup);

  MLM_UNROLL
  for (int part = 0; part < mlm::TILE_PARTS; part++) {
    const float2 scores = mlm::inner_products(owned, key_tile, part, lane) * (mlm::SCALE * mlm::LOG2_E);
    const float2 dweights = mlm::inner_products(grads, value_tile, part, lane);
    float2 dscores = float2(0.0f, 0.0f);
    MLM_UNROLL
    for (int i = 0; i < 2; i++) {
      const int key = tile + part * mlm::SIDE + column + i;
      const float factor = DROPOUT ? mlm::dropout_factor(seed, key, threshold, kept_scale) : 1.0f;
      const float dscore = mlm::SCALE * mlm::power_of_two(scores[i] - log_total) * (factor * dweights[i] - mean);
      const bool seen = key >= begin && key < end && (!RANKS || key_ranks[key] <= rank);
      dscores[i] = seen ? dscore : 0.0f;
    }
    mlm::add_weighted(sums, dscores, key_tile, part, lane);
  }
}

if (own < count) {
  mlm::store_owned<ROTARY>(sums, dqueries + offset, own_rotations, column);
  if (column == 0) {
    means[mlm::offset_of(head, count, query)] = mean;
  }
}
