// One threadgroup turns one row of logits into its loss, its arg-max and, if GRADIENT, its gradient.
// The row is read once, and once more for the gradient.
//
// This is the body of the kernel: MLX writes the signature from the names in loss_rows.py. Inputs are indexed
// directly, never through a local pointer, because MLX moves small ones to another address space.

constexpr int LANES = 32;
constexpr int SIMDGROUPS = THREADS / LANES;
// Each thread takes RUN neighbouring columns at a time, so a SIMD group reads one unbroken stretch of memory.
constexpr int RUN = 4;

threadgroup float peaks[SIMDGROUPS];
threadgroup int winners[SIMDGROUPS];
threadgroup float totals[SIMDGROUPS];
threadgroup float means[SIMDGROUPS];

const uint row = threadgroup_position_in_grid.y;
const int member = int(thread_position_in_threadgroup.x);
const int lane = int(thread_index_in_simdgroup);
const int size = logits_shape[1];
const size_t start = size_t(row) * size_t(size);
const float weight = weights[row];

// The whole threadgroup leaves together, so no thread is left at the barrier.
if (weight == 0.0f) {
  if (member == 0) {
    losses[row] = 0.0f;
    predictions[row] = -1;
  }
  if (GRADIENT) {
    for (int column = member; column < size; column += THREADS) {
      gradients[start + column] = T(0.0f);
    }
  }
  return;
}

const int target = ids[row];
const bool known = target >= 0 && target < size;
float target_logit = 0.0f;
if (known) {
  target_logit = float(logits[start + target]) + bias[target];
}
// The mean logit is measured from a value of the row, so that a large common offset costs it no precision.
const float origin = metal::isfinite(target_logit) ? target_logit : 0.0f;
const float share = 1.0f / float(size);

// Columns past the last whole run go to the first threads, one each.
const int whole = size - size % RUN;
const int spare = whole + member;

// total is the sum of exp(logit - peak) so far. A finite first peak keeps -inf logits from giving inf - inf.
float peak = -FLT_MAX;
int winner = 0;
float total = 0.0f;
float mean = 0.0f;

for (int first = member * RUN; first < whole; first += THREADS * RUN) {
  const float before = peak;
  float values[RUN];
  for (int i = 0; i < RUN; i++) {
    values[i] = float(logits[start + first + i]) + bias[first + i];
    winner = values[i] > peak ? first + i : winner;
    peak = values[i] > peak ? values[i] : peak;
  }
  total *= metal::fast::exp(before - peak);
  for (int i = 0; i < RUN; i++) {
    total += metal::fast::exp(values[i] - peak);
    mean += (values[i] - origin) * share;
  }
}
if (spare < size) {
  const float before = peak;
  const float value = float(logits[start + spare]) + bias[spare];
  winner = value > peak ? spare : winner;
  peak = value > peak ? value : peak;
  total = total * metal::fast::exp(before - peak) + metal::fast::exp(value - peak);
  mean += (value - origin) * share;
}

// Merge within each SIMD group. Among equal peaks the first column wins.
const float group_peak = metal::simd_max(peak);
const int group_winner = metal::simd_min(peak == group_peak ? winner : size);
const float group_total = metal::simd_sum(total * metal::fast::exp(peak - group_peak));
const float group_mean = metal::simd_sum(mean);
if (lane == 0) {
  peaks[simdgroup_index_in_threadgroup] = group_peak;
  winners[simdgroup_index_in_threadgroup] = group_winner;
  totals[simdgroup_index_in_threadgroup] = group_total;
  means[simdgroup_index_in_threadgroup] = group_mean;
}
threadgroup_barrier(mem_flags::mem_threadgroup);

// Every SIMD group merges all the partial results for itself, which saves a second barrier.
peak = -FLT_MAX;
winner = size;
total = 0.0f;
mean = 0.0f;
if (lane < SIMDGROUPS) {
  peak = peaks[lane];
  winner = winners[lane];
  total = totals[lane];
  mean = means[lane];
}
const float row_peak = metal::simd_max(peak);
const int row_winner = metal::simd_min(peak == row_peak ? winner : size);
const float row_total = metal::simd_sum(total * metal::fast::exp(peak - row_peak));
const float row_mean = metal::simd_sum(mean);

// Metal does not promise that fast::exp passes a NaN on, so NaN and +inf logits are found in the mean and the peak.
const bool broken = !known || metal::isnan(row_mean) || !metal::isfinite(row_peak);

if (member == 0) {
  float gap = row_peak - target_logit;
  // Without smoothing, a mean of -inf must not be multiplied by zero.
  if (smoothing > 0.0f) {
    gap = (1.0f - smoothing) * gap + smoothing * ((row_peak - origin) - row_mean);
  }
  losses[row] = broken ? NAN : metal::precise::log(row_total) + gap;
  predictions[row] = row_winner;
}

if (GRADIENT) {
  const float scale = broken ? NAN : weight / row_total;
  const float elsewhere = weight * smoothing * share;
  const float at_target = weight * (1.0f - smoothing) + elsewhere;
  for (int first = member * RUN; first < whole; first += THREADS * RUN) {
    // All the reads come before the writes: the compiler cannot tell that the buffers do not overlap.
    float values[RUN];
    for (int i = 0; i < RUN; i++) {
      values[i] = float(logits[start + first + i]) + bias[first + i];
    }
    for (int i = 0; i < RUN; i++) {
      const float wanted = first + i == target ? at_target : elsewhere;
      gradients[start + first + i] = T(scale * metal::fast::exp(values[i] - row_peak) - wanted);
    }
  }
  if (spare < size) {
    const float value = float(logits[start + spare]) + bias[spare];
    const float wanted = spare == target ? at_target : elsewhere;
    gradients[start + spare] = T(scale * metal::fast::exp(value - row_peak) - wanted);
  }
}
