// Stands between ggml's scheduler and its CUDA back end. It counts each graph's work, and makes
// up what the host will read, so that a reply goes on although nothing is computed.
#include <algorithm>
#include <map>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

#include "./state.h"
#include "ggml-backend-impl.h"  // NOLINT(build/include_subdir)
#include "ggml-cuda.h"          // NOLINT(build/include_subdir)
#include "ggml-impl.h"          // NOLINT(build/include_subdir)

namespace standin {
namespace {

constexpr int TOKEN = 70;  // is always sampled; no vocabulary of ours ends a reply with it
// With this, 256 rows that choose 8 of 128 experts reach 84 of them, as DiffusionGemma's do.
constexpr double SKEW = 8.6;

template <class Value>
void fill(ggml_tensor *node, Value value_at) {
  auto *data = reinterpret_cast<decltype(value_at(0)) *>(backing(node->data, ggml_nbytes(node)));
  if (data && ggml_is_contiguous(node)) {
    for (int64_t at = 0, count = ggml_nelements(node); at < count; at++) {
      data[at] = value_at(at);
    }
  }
}

// Ranks the experts for each row, with a trained router's skew. Popular ones are not neighbours.
void invent_ranking(ggml_tensor *node) {
  static std::mt19937 random;
  const int experts = node->ne[0];
  std::vector<int> by_popularity(experts);
  std::iota(by_popularity.begin(), by_popularity.end(), 0);
  std::shuffle(by_popularity.begin(), by_popularity.end(), random);
  std::vector<int> rankings;
  std::vector<double> scores(experts);
  for (int64_t row = 0; row < ggml_nrows(node); row++) {
    for (int place = 0; place < experts; place++) {
      const double noise = std::extreme_value_distribution<>()(random);
      scores[by_popularity[place]] = noise - SKEW * place / experts;
    }
    const auto own = rankings.insert(rankings.end(), by_popularity.begin(), by_popularity.end());
    std::sort(own, rankings.end(), [&](int a, int b) { return scores[a] > scores[b]; });
  }
  fill(node, [&](int64_t at) { return rankings[at]; });
}

// The host reads the routing of experts that it holds, which are in a later graph, and that of
// unquantised experts.
void invent_routing(ggml_cgraph *graph) {
  bool is_read = true;
  for (int index = graph->n_nodes; index--;) {
    ggml_tensor *node = graph->nodes[index];
    if (node->op == GGML_OP_MUL_MAT_ID) {
      const ggml_tensor *experts = node->src[0];
      is_read = !ggml_is_quantized(experts->type) ||
                ggml_backend_buffer_get_usage(experts->buffer) != GGML_BACKEND_BUFFER_USAGE_WEIGHTS;
    }
    if (node->op == GGML_OP_ARGSORT && std::exchange(is_read, false)) {
      invent_ranking(node);
    }
  }
}

void invent_outputs(ggml_cgraph *graph) {
  for (int index = 0; index < graph->n_nodes; index++) {
    ggml_tensor *node = graph->nodes[index];
    if (!(node->flags & GGML_TENSOR_FLAG_OUTPUT) || ggml_nbytes(node) > LARGEST_COPY) {
      continue;
    }
    if (node->type == GGML_TYPE_I32) {
      fill(node, [width = node->ne[0]](int64_t at) -> int { return TOKEN + at % width; });
    } else if (node->type == GGML_TYPE_F32) {
      fill(node, [](int64_t) { return 0.5f; });
    }
  }
}

decltype(ggml_backend_device_i::init_backend) real_init;
decltype(ggml_backend_i::graph_compute) real_compute;

ggml_status compute(ggml_backend_t backend, ggml_cgraph *graph) {
  // A replay runs no host code, so it is given the counts of the capture. ggml has the same key.
  static std::map<std::pair<ggml_backend_t, ggml_tensor *>, Counts> launched;
  Counts &own = launched[{backend, graph->nodes[0]}];
  auto &counts = state().counts;
  const int64_t replays = counts["cuda_graphs"], captures = counts["captures"];
  invent_routing(graph);
  ggml_status status;
  const Counts counted = count_launches(graph, [&] { status = real_compute(backend, graph); });
  invent_outputs(graph);
  counts["graphs"]++;
  if (counts["cuda_graphs"] > replays && counts["captures"] == captures) {
    counts["graphs_replayed"]++;
    trace("replayed");
  } else {
    own = counted;
    trace("not_replayed");
  }
  for (const auto &[name, count] : own) {
    counts[name] += count;
  }
  return status;
}

ggml_backend_t init(ggml_backend_dev_t device, const char *options) {
  ggml_backend_t backend = real_init(device, options);
  real_compute = std::exchange(backend->iface.graph_compute, compute);
  return backend;
}

const bool hooked = [] {
  for (size_t index = 0; index < state().cards.size(); index++) {
    ggml_backend_dev_t device = ggml_backend_reg_dev_get(ggml_backend_cuda_reg(), index);
    real_init = std::exchange(device->iface.init_backend, init);
  }
  return true;
}();

}  // namespace
}  // namespace standin
