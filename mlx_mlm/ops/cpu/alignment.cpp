// The sum over alignments, one graph at a time. ops/alignment.py has the definitions.
// in: scores (rows * nodes, nodes), emissions (rows * targets, nodes), the graph of each node and of each target.
#include "kernel.h"
#include "math.h"

namespace {

struct Graph {
  Size node, target;  // the first of each, counted through all rows
  Size column;        // the first node's index in its row
  Size nodes, targets;

  // Target t must be at a node in [t, end(t)), so that enough nodes remain for the later targets.
  Size end(Size t) const { return t ? nodes - targets + t + 1 : 1; }
  float* of_node(const Tensor& tensor, Size u) const { return tensor.row(node + u) + column; }
  float* of_target(const Tensor& tensor, Size t) const { return tensor.row(target + t) + column; }
};

Size run_length(const int32_t* numbers, Size first, Size end) {
  return std::find_if(numbers + first, numbers + end, [&](int32_t n) { return n != numbers[first]; }) - numbers - first;
}

// Runs body(graph, moves) for each graph, where moves[u * nodes + v] is the log-probability of going from u to v > u.
template <class Body>
void for_each_graph(const Call& call, Body body) {
  const Size width = call.in[0].columns, rows = call.in[0].rows / width, count = call.in[1].rows / rows;
  const int32_t *nodes = call.in[2].row<int32_t>(), *targets = call.in[3].row<int32_t>();
  std::vector<Graph> graphs;
  for (Size row = 0; row < rows; row++) {
    const Size last_node = (row + 1) * width, last_target = (row + 1) * count;
    for (Size u = row * width, t = row * count; u < last_node && t < last_target && targets[t] >= 0;) {
      const Graph graph{u, t, u % width, run_length(nodes, u, last_node), run_length(targets, t, last_target)};
      graphs.push_back(graph);
      u += graph.nodes;
      t += graph.targets;
    }
  }
  parallel(graphs.size(), [&](Size index) {
    const Graph& graph = graphs[index];
    const Size n = graph.nodes;
    std::vector<float> moves(n * n), work(n);
    for (Size u = 0; u + 1 < n; u++) {
      const float* scores = graph.of_node(call.in[0], u) + u + 1;
      const Size later = n - u - 1;
      const float maximum = largest(scores, later);
      std::copy_n(scores, later, work.data());
      const float total = maximum + std::log(exponentiate(work.data(), later, maximum));
      for (Size v = 0; v < later; v++) moves[u * n + u + 1 + v] = scores[v] - total;
    }
    body(graph, moves.data());
  });
}

void clear(const Call& call) {
  for (const Tensor& tensor : call.out) std::fill_n(tensor.row(), tensor.size(), 0.0f);
}

}  // namespace

// out: losses (rows, targets), and in the shape of the emissions the log-probability of arriving at each node.
KERNEL(alignment) {
  clear(call);
  for_each_graph(call, [&](const Graph& graph, const float* moves) {
    const Size n = graph.nodes, last = graph.targets - 1;
    std::vector<float> peaks(n);
    float* maximum = peaks.data();
    for (Size t = 1; t <= last; t++) {
      const float *arrived = graph.of_target(call.out[1], t - 1), *emitted = graph.of_target(call.in[1], t - 1);
      float* sums = graph.of_target(call.out[1], t);
      const Size end = graph.end(t);
      std::fill_n(maximum, n, -INFINITY);
      for (Size u = t - 1; u < graph.end(t - 1); u++) {
        const float reached = arrived[u] + emitted[u], *onward = moves + u * n;
#pragma omp simd
        for (Size v = u + 1; v < end; v++)
          maximum[v] = reached + onward[v] > maximum[v] ? reached + onward[v] : maximum[v];
      }
      for (Size u = t - 1; u < graph.end(t - 1); u++) {
        const float reached = arrived[u] + emitted[u], *onward = moves + u * n;
#pragma omp simd
        for (Size v = u + 1; v < end; v++) sums[v] += fast_exp(reached + onward[v] - maximum[v]);
      }
      for (Size v = t; v < end; v++) sums[v] = maximum[v] + std::log(sums[v]);
    }
    const float likelihood = graph.of_target(call.out[1], last)[n - 1] + graph.of_target(call.in[1], last)[n - 1];
    call.out[0].row()[graph.target + last] = -likelihood;
  });
}

// in: the same, then the arrivals and the losses' cotangents. out: the gradients of the scores and of the emissions.
KERNEL(alignment_backward) {
  clear(call);
  for_each_graph(call, [&](const Graph& graph, const float* moves) {
    const Size n = graph.nodes, last = graph.targets - 1;
    graph.of_target(call.out[1], last)[n - 1] = -call.in[5].row()[graph.target + last];
    for (Size t = last; t > 0; t--) {
      const float *arrived = graph.of_target(call.in[4], t - 1), *emitted = graph.of_target(call.in[1], t - 1);
      const float *arrivals = graph.of_target(call.in[4], t), *gradients = graph.of_target(call.out[1], t);
      const Size end = graph.end(t);
      for (Size u = t - 1; u < graph.end(t - 1); u++) {
        const float reached = arrived[u] + emitted[u], *onward = moves + u * n;
        float *dscores = graph.of_node(call.out[0], u), sum = 0;
#pragma omp simd reduction(+ : sum)
        for (Size v = u + 1; v < end; v++) {
          const float flow = gradients[v] * fast_exp(reached + onward[v] - arrivals[v]);
          dscores[v] += flow;
          sum += flow;
        }
        graph.of_target(call.out[1], t - 1)[u] = sum;
      }
    }
    // Back through each node's softmax.
    for (Size u = 0; u + 1 < n; u++) {
      float *dscores = graph.of_node(call.out[0], u), sum = 0;
#pragma omp simd reduction(+ : sum)
      for (Size v = u + 1; v < n; v++) sum += dscores[v];
#pragma omp simd
      for (Size v = u + 1; v < n; v++) dscores[v] -= sum * fast_exp(moves[u * n + v]);
    }
  });
}
