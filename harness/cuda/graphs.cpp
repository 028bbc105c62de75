// Stands between ggml's scheduler and its CUDA back end. It counts each graph's bytes, and makes
// up what the host will read, so that a reply goes on although nothing is computed.
#include <algorithm>
#include <utility>

#include "./state.h"
#include "ggml-backend-impl.h"  // NOLINT(build/include_subdir)
#include "ggml-cuda.h"          // NOLINT(build/include_subdir)
#include "ggml-impl.h"          // NOLINT(build/include_subdir)

namespace standin {
namespace {

constexpr int TOKEN = 70;  // is always sampled; no vocabulary of ours ends a reply with it
constexpr int EXPERTS_USED = 8;

template <class Value>
void fill(ggml_tensor *node, Value value_at) {
  auto *data = reinterpret_cast<decltype(value_at(0)) *>(backing(node->data, ggml_nbytes(node)));
  if (data && ggml_is_contiguous(node)) {
    for (int64_t at = 0, count = ggml_nelements(node); at < count; at++) {
      data[at] = value_at(at);
    }
  }
}

// The host reads the routing at the end of a split, and before an unquantised product.
void invent_routing(ggml_cgraph *graph) {
  bool is_read = true;
  for (int index = graph->n_nodes; index--;) {
    ggml_tensor *node = graph->nodes[index];
    is_read |= node->op == GGML_OP_MUL_MAT_ID && !ggml_is_quantized(node->src[0]->type);
    if (node->op == GGML_OP_ARGSORT && std::exchange(is_read, false)) {
      const int64_t experts = node->ne[0];
      fill(node, [=](int64_t at) -> int { return (at / experts * EXPERTS_USED + at) % experts; });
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

// As if each operation read its operands once and wrote its result once, with no fusion.
int64_t bytes_moved(const ggml_tensor *node) {
  if (ggml_op_is_empty(node->op)) {
    return 0;
  }
  const ggml_tensor *first = node->src[0];
  switch (node->op) {
    case GGML_OP_GET_ROWS:
    case GGML_OP_CPY:
      return 2 * ggml_nbytes(node);
    case GGML_OP_SET_ROWS:
      return 2 * ggml_nbytes(first);
    default:
      break;
  }
  int64_t total = ggml_nbytes(node);
  for (const ggml_tensor *source : node->src) {
    total += source ? ggml_row_size(source->type, ggml_nelements(source)) : 0;
  }
  if (node->op == GGML_OP_MUL_MAT_ID) {  // experts that no row chose are not read
    total -= std::max<int64_t>(first->ne[2] - ggml_nelements(node->src[2]), 0) * first->nb[2];
  }
  if (node->op == GGML_OP_MUL_MAT && first->type == GGML_TYPE_F16 &&
      node->op_params[0] == GGML_PREC_F32) {  // an F32 copy is written, and read
    total += 2 * sizeof(float) * ggml_nelements(first);
  }
  return total;
}

decltype(ggml_backend_device_i::init_backend) real_init;
decltype(ggml_backend_i::graph_compute) real_compute;

ggml_status compute(ggml_backend_t backend, ggml_cgraph *graph) {
  invent_routing(graph);
  auto &counts = state().counts;
  auto before = counts;
  const ggml_status status = real_compute(backend, graph);
  invent_outputs(graph);
  counts["graphs"]++;
  if (counts["cuda_graphs"] > before["cuda_graphs"] && counts["captures"] == before["captures"]) {
    counts["graphs_replayed"]++;
    counts["launches_replayed"] += counts["launches"] - before["launches"];
    trace("replayed");
  } else {
    trace("not_replayed");
  }
  for (int index = 0; index < graph->n_nodes; index++) {
    counts["bytes_moved"] += bytes_moved(graph->nodes[index]);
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
