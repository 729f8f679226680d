// What the losses over a vocabulary share. A chunk's logits are overwritten with their gradient.
//
// in: hidden, vocabulary, bias, ids, weights. numbers: smoothing, rows in a chunk.
// out: losses, statistics, and none, the first or all of dhidden, dvocabulary, dbias.
#pragma once

#include "kernel.h"
#include "math.h"

// The first index of the largest value, which is `maximum`.
INLINE int32_t index_of(const float* x, Size size, float maximum) {
  int32_t first = size;
#pragma omp simd reduction(min : first)
  for (int32_t i = 0; i < int32_t(size); i++) first = std::min(first, x[i] == maximum ? i : INT32_MAX);
  return first < size ? first : 0;
}

// A row of logits, replaced by e^(logit - maximum).
struct CrossEntropy {
  float loss;
  int32_t prediction;
  double total = 0;

  CrossEntropy(float* logits, Size size, float maximum, int32_t id, float smoothing)
      : prediction(index_of(logits, size, maximum)) {
    float wanted = id >= 0 && id < size ? (1 - smoothing) * (logits[id] - maximum) : NAN;
    if (smoothing) {
      float sum = 0;
#pragma omp simd reduction(+ : sum)
      for (Size i = 0; i < size; i++) sum += logits[i] - maximum;
      wanted += smoothing * sum / size;
    }
    // In pieces: added one by one to a total near 1, tens of thousands of tiny terms would be rounded away.
    for (Size i = 0; i < size; i += 1024) total += exponentiate(logits + i, std::min<Size>(1024, size - i), maximum);
    loss = std::log(total) - wanted;
  }

  // Replaces the row once more, with its weighted gradient.
  void differentiate(float* row, Size size, int32_t id, float weight, float smoothing) const {
    const float scale = weight / total, floor = weight * smoothing / size;
#pragma omp simd
    for (Size i = 0; i < size; i++) row[i] = row[i] * scale - floor;
    if (id >= 0 && id < size) row[id] -= weight * (1 - smoothing);
  }
};

// Calls begin(first, count) for each chunk, then score(row, index in the chunk, logits) for its rows that have weight.
template <class Begin, class Score>
void score_in_chunks(const Call& call, Begin begin, Score score) {
  const Tensor &hidden = call.in[0], &vocabulary = call.in[1];
  const Size width = hidden.columns, size = vocabulary.rows, gradients = call.out.size() - 2;
  const float* weights = call.in[4].row();

  Size rows = hidden.rows;
  std::fill_n(call.out[0].row(), rows, 0.0f);
  while (rows > 0 && weights[rows - 1] == 0) rows--;  // Spare slots come last, and cost nothing.
  if (gradients) std::fill(call.out[2].row(rows), call.out[2].row(hidden.rows), 0.0f);
  if (gradients > 1) std::fill_n(call.out[4].row(), size, 0.0f);
  if (gradients > 1 && rows == 0) std::fill_n(call.out[3].row(), size * width, 0.0f);
  if (rows == 0) return;

  const Size chunk = std::min<Size>(rows, call.numbers[1]);
  const Scratch buffer(chunk * size);
  float* logits = buffer.data;
  for (Size first = 0; first < rows; first += chunk) {
    const Size count = std::min(chunk, rows - first);
    const View states{hidden.row(first), width};
    begin(first, count);
    multiply_in_parallel(count, size, width, states, {vocabulary.row(), width, true}, logits, false, call.in[2].row());
    parallel(count, [&](Size i) {
      if (weights[first + i] == 0)
        std::fill_n(logits + i * size, size, 0.0f);
      else
        score(first + i, i, logits + i * size);
    });
    if (gradients)
      multiply_in_parallel(count, width, size, {logits, size}, {vocabulary.row(), width}, call.out[2].row(first), false);
    if (gradients > 1) {
      multiply_in_parallel(size, width, count, {logits, size, true}, states, call.out[3].row(), first > 0);
      add_columns(logits, count, size, call.out[4].row());
    }
  }
}
