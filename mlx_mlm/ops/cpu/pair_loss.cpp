// Losses between a student's and a teacher's scores for every pair of tokens, one head of one document at a time.
#include "kernel.h"
#include "math.h"

namespace {

constexpr Size BLOCK = 32;        // queries whose scores exist at once
constexpr float HIDDEN = -1e30f;  // It fills a row of scores up to whole vectors. An infinity would give NaN.

// Both return a query's loss, and replace the student's scores with their gradients.
float squared_error(float* student, const float* teacher, Size size) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (Size i = 0; i < size; i++) {
    const float error = student[i] - teacher[i];
    sum += error * error;
    student[i] = 2 * error;
  }
  return sum;
}

float divergence(float* student, float* teacher, Size size) {
  const float our_max = largest(student, size), their_max = largest(teacher, size);
  float ours = 0, theirs = 0, gap = 0;
#pragma omp simd reduction(+ : ours, theirs, gap)
  for (Size i = 0; i < size; i++) {
    const float s = student[i] - our_max, t = teacher[i] - their_max;
    const float q = fast_exp(s), p = fast_exp(t);
    student[i] = q, teacher[i] = p;
    ours += q, theirs += p, gap += p * (t - s);
  }
  const float our_scale = 1 / ours, their_scale = 1 / theirs;
#pragma omp simd
  for (Size i = 0; i < size; i++) student[i] = student[i] * our_scale - teacher[i] * their_scale;
  return gap * their_scale + std::log(ours * their_scale);
}

// One head of a document's vectors, side by side, times the square root of the scores' scale.
struct Vectors {
  Size size = 0;
  std::vector<float> values;

  float scale() const { return std::pow(float(size), -0.25f); }
  View from(Size token, bool transposed = false) const { return {values.data() + token * size, size, transposed}; }

  void read(const Tensor& all, Size start, Size tokens, Size head, Size heads) {
    size = all.columns / heads;
    values.resize(tokens * size);
    const float factor = scale();
    for (Size i = 0; i < tokens; i++)
      for (Size j = 0; j < size; j++) values[i * size + j] = all.row(start + i)[head * size + j] * factor;
  }
};

}  // namespace

// in: each token's document's end, or for padding its own index; the student's queries and keys; the teacher's.
// numbers: heads, and whether the loss is the divergence.
// out: (heads, tokens), with each document's loss at its first token; then no gradient, or that of the queries and
// that of the keys, or their sum.
KERNEL(pair_loss) {
  const int32_t* ends = call.in[0].row<int32_t>();
  const Size heads = call.numbers[0];
  const bool of_softmaxes = call.numbers[1], with_gradients = call.out.size() > 1;
  std::vector<Size> starts;
  for (Size start = 0; start < call.in[0].size(); start = std::max<Size>(start + 1, ends[start]))
    if (ends[start] > start) starts.push_back(start);
  for (const Tensor& out : call.out) std::fill_n(out.row(), out.size(), 0.0f);

  parallel(starts.size() * heads, [&](Size task) {
    const Size start = starts[task % starts.size()], head = task / starts.size(), tokens = ends[start] - start;
    thread_local Vectors vectors[4];
    thread_local std::vector<float> memory;
    for (int i = 0; i < 4; i++) vectors[i].read(call.in[1 + i], start, tokens, head, heads);
    const Vectors &q = vectors[0], &k = vectors[1], &their_q = vectors[2], &their_k = vectors[3];
    const Size size = q.size, stride = (tokens + 15) & -16;
    memory.assign(2 * BLOCK * stride + 2 * tokens * size, 0.0f);
    float *ours = memory.data(), *theirs = ours + BLOCK * stride;
    float *dq = theirs + BLOCK * stride, *dk = dq + tokens * size;
    double loss = 0;
    for (Size first = 0; first < tokens; first += BLOCK) {
      const Size count = std::min(BLOCK, tokens - first);
      multiply(count, tokens, size, q.from(first), k.from(0, true), ours, stride, false);
      multiply(count, tokens, their_q.size, their_q.from(first), their_k.from(0, true), theirs, stride, false);
      for (Size i = 0; i < count; i++) {
        float *student = ours + i * stride, *teacher = theirs + i * stride;
        for (float* row : {student, teacher}) std::fill(row + tokens, row + stride, HIDDEN);
        loss += of_softmaxes ? divergence(student, teacher, stride) : squared_error(student, teacher, stride);
      }
      if (!with_gradients) continue;
      multiply(count, size, tokens, {ours, stride}, k.from(0), dq + first * size, size, false);
      multiply(tokens, size, count, {ours, stride, true}, q.from(first), dk, size, true);
    }
    call.out[0].row(head)[start] = loss / heads;
    if (!with_gradients) return;
    const float factor = q.scale() / heads;
    for (Size i = 0; i < tokens; i++) {
      float *of_query = call.out[1].row(start + i) + head * size, *of_key = call.out.back().row(start + i) + head * size;
      for (Size j = 0; j < size; j++) of_query[j] = dq[i * size + j] * factor;
      for (Size j = 0; j < size; j++) of_key[j] += dk[i * size + j] * factor;
    }
  });
}
