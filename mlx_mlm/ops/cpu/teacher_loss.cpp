// The masked loss mixed with the divergence from a teacher's distribution.
#include "vocabulary_loss.h"

namespace {

// Returns KL(teacher || student) at a temperature, and replaces the teacher's logits with the student's probabilities
// minus the teacher's. `maximum` and `teacher_max` are the largest logits.
float divergence(const float* student, float* teacher, Size size, float maximum, float teacher_max, float temperature) {
  const float inverse = 1 / temperature;
  thread_local std::vector<float> buffer;
  buffer.resize(size);
  float* softened = buffer.data();
  double ours = 0, theirs = 0, gap = 0;
  for (Size first = 0; first < size; first += 1024) {  // in pieces, as for the cross-entropy
    const Size last = std::min(size, first + 1024);
    float our_part = 0, their_part = 0, gap_part = 0;
#pragma omp simd reduction(+ : our_part, their_part, gap_part)
    for (Size i = first; i < last; i++) {
      const float s = (student[i] - maximum) * inverse, t = (teacher[i] - teacher_max) * inverse;
      const float q = fast_exp(s), p = fast_exp(t);
      softened[i] = q, teacher[i] = p;
      our_part += q, their_part += p, gap_part += p * (t - s);
    }
    ours += our_part, theirs += their_part, gap += gap_part;
  }
  const float our_scale = 1 / ours, their_scale = 1 / theirs;
#pragma omp simd
  for (Size i = 0; i < size; i++) teacher[i] = softened[i] * our_scale - teacher[i] * their_scale;
  return gap / theirs + std::log(ours / theirs);
}

}  // namespace

// in: also the teacher's hidden, vocabulary and bias. numbers: also the teacher's share and the temperature.
// statistics: each row's cross-entropy, its divergence, whether it is right, and whether it agrees with the teacher.
KERNEL(teacher_loss) {
  const Tensor &hidden = call.in[5], &vocabulary = call.in[6];
  const Size size = vocabulary.rows, width = vocabulary.columns;
  const int32_t* ids = call.in[3].row<int32_t>();
  const float smoothing = call.numbers[0], share = call.numbers[2], temperature = call.numbers[3];
  const Scratch teacher_logits(std::min<Size>(hidden.rows, call.numbers[1]) * size);
  std::fill_n(call.out[1].row(), call.out[1].size(), 0.0f);
  score_in_chunks(
      call,
      [&](Size first, Size count) {
        multiply_in_parallel(count, size, width, {hidden.row(first), width}, {vocabulary.row(), width, true},
                             teacher_logits.data, false, call.in[7].row());
      },
      [&](Size row, Size index, float* logits) {
        float *teacher = teacher_logits.data + index * size, *statistics = call.out[1].row(row);
        const float maximum = largest(logits, size), teacher_max = largest(teacher, size);
        const int32_t teacher_best = index_of(teacher, size, teacher_max);
        statistics[1] = temperature * temperature * divergence(logits, teacher, size, maximum, teacher_max, temperature);
        const CrossEntropy scored(logits, size, maximum, ids[row], smoothing);
        statistics[0] = scored.loss;
        statistics[2] = scored.prediction == ids[row];
        statistics[3] = scored.prediction == teacher_best;
        call.out[0].row()[row] = (1 - share) * statistics[0] + share * statistics[1];
        if (call.out.size() == 2) return;
        const float weight = call.in[4].row()[row], soft_weight = weight * share * temperature;
        scored.differentiate(logits, size, ids[row], weight * (1 - share), smoothing);
#pragma omp simd
        for (Size i = 0; i < size; i++) logits[i] += soft_weight * teacher[i];
      });
}
