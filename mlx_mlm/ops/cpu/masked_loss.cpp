// The fused masked loss. A chunk's logits become their own gradient in place.
#include "kernel.h"
#include "math.h"

namespace {

// Turns one row of logits into its weighted gradient, if that is wanted.
void score(float* logits, Size size, int32_t id, float weight, float smoothing, bool gradient, float& loss,
           int32_t& prediction) {
  if (weight == 0) {
    std::fill_n(logits, size, 0.0f);
    return;
  }
  const bool known = id >= 0 && id < size;
  const float most = largest(logits, size);
  int32_t first = size;
#pragma omp simd reduction(min : first)
  for (int32_t i = 0; i < int32_t(size); i++) first = std::min(first, logits[i] == most ? i : INT32_MAX);
  prediction = first < size ? first : 0;

  float wanted = known ? (1 - smoothing) * (logits[id] - most) : NAN;
  if (smoothing) {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (Size i = 0; i < size; i++) sum += logits[i] - most;
    wanted += smoothing * sum / size;
  }
  // In pieces: added one by one to a total near 1, tens of thousands of tiny terms would be rounded away.
  double total = 0;
  for (Size i = 0; i < size; i += 1024) total += exponentiate(logits + i, std::min<Size>(1024, size - i), most);
  loss = std::log(total) - wanted;
  if (!gradient) return;
  const float scale = weight / total, floor = weight * smoothing / size;
#pragma omp simd
  for (Size i = 0; i < size; i++) logits[i] = logits[i] * scale - floor;
  if (known) logits[id] -= weight * (1 - smoothing);
}

}  // namespace

// in: hidden, vocabulary, bias, ids, weights. numbers: smoothing, rows in a chunk or 0.
// out: losses, predictions (int32), and none, the first or all of dhidden, dvocabulary, dbias.
KERNEL(masked_loss) {
  const Tensor &hidden = call.in[0], &vocabulary = call.in[1];
  const Size width = hidden.columns, size = vocabulary.rows, gradients = call.out.size() - 2;
  const int32_t* ids = call.in[3].row<int32_t>();
  const float* weights = call.in[4].row();
  float* losses = call.out[0].row();
  int32_t* predictions = call.out[1].row<int32_t>();

  Size rows = hidden.rows;
  std::fill_n(losses, rows, 0.0f);
  std::fill_n(predictions, rows, -1);
  while (rows > 0 && weights[rows - 1] == 0) rows--;  // Spare slots come last, and cost nothing.
  if (gradients) std::fill(call.out[2].row(rows), call.out[2].row(hidden.rows), 0.0f);
  if (gradients > 1) std::fill_n(call.out[4].row(), size, 0.0f);
  if (gradients > 1 && rows == 0) std::fill_n(call.out[3].row(), size * width, 0.0f);
  if (rows == 0) return;

  // Enough rows to pay for a pass over the vocabulary matrix, and no more, so that narrow models stay in cache.
  const Size chunks = (rows - 1) / std::max<Size>(128, width / 2) + 1;
  const Size chunk = std::min<Size>(rows, call.numbers[1] ? call.numbers[1] : (rows - 1) / chunks + 1);
  const Scratch buffer(chunk * size);
  float* logits = buffer.data;
  for (Size first = 0; first < rows; first += chunk) {
    const Size count = std::min(chunk, rows - first);
    const View states{hidden.row(first), width};
    multiply_in_parallel(count, size, width, states, {vocabulary.row(), width, true}, logits, false, call.in[2].row());
    parallel(count, [&](Size i) {
      const Size row = first + i;
      score(logits + i * size, size, ids[row], weights[row], call.numbers[0], gradients, losses[row], predictions[row]);
    });
    if (gradients)
      multiply_in_parallel(count, width, size, {logits, size}, {vocabulary.row(), width}, call.out[2].row(first), false);
    if (gradients > 1) {
      multiply_in_parallel(size, width, count, {logits, size, true}, states, call.out[3].row(), first > 0);
      add_columns(logits, count, size, call.out[4].row());
    }
  }
}
