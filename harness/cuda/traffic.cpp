// Counts launches by kernel, and the bytes that each reads and writes in the card's memory.
//
// ggml fuses neighbouring nodes into one operation, which launches one kernel or several. What
// passes between fused nodes never reaches memory. No cache is assumed to save anything.
#include <algorithm>
#include <set>
#include <string>
#include <vector>

#include "./state.h"
#include "ggml-impl.h"  // NOLINT(build/include_subdir)

namespace standin {
namespace {

struct Operation {
  int first_node;
  std::vector<std::string> kernels;
};

std::vector<Operation> operations;  // of the graph that is being computed

// These work on indices or on partial sums, which are few beside the operands.
const std::set<std::string> HELPERS = {
    "cudaMemset",
    "flash_attn_combine_results",
    "flash_attn_mask_to_KV_max",
    "flash_attn_stream_k_fixup_general",
    "flash_attn_stream_k_fixup_uniform",
    "mm_ids_helper",
    "mul_mat_q_stream_k_fixup",
    "top_k_radix_init",
    "top_k_radix_select",
};

// A mangled name has the length of the plain one before it.
std::string plain_name(const std::string &name) {
  const size_t digits = name.find_first_of("0123456789");
  if (name.rfind("_Z", 0) != 0) {
    return name;
  }
  size_t count;
  const int length = std::stoi(name.substr(digits), &count);
  return name.substr(digits + count, length);
}

bool starts_with(const std::string &text, const char *start) { return text.rfind(start, 0) == 0; }
bool is_product(const ggml_tensor *node) {
  return node->op == GGML_OP_MUL_MAT || node->op == GGML_OP_MUL_MAT_ID;
}
int64_t size_of(const ggml_tensor *x) { return ggml_row_size(x->type, ggml_nelements(x)); }

// Returns a product's rows in 8 bits. Experts get a copy of a row for each that it chose.
int64_t quantised_rows(const ggml_tensor *product) {
  return ggml_row_size(GGML_TYPE_Q8_1, product->src[1]->ne[0]) * ggml_nrows(product);
}

int64_t bytes_read(const ggml_tensor *node, int place, bool is_quantised) {
  const ggml_tensor *source = node->src[place];
  if (node->op == GGML_OP_GET_ROWS && place == 0) {
    return ggml_row_size(source->type, ggml_nelements(node));
  }
  if ((node->op == GGML_OP_CPY && place == 1) || (node->op == GGML_OP_SET_ROWS && place == 2)) {
    return 0;  // it is the target
  }
  if (node->op == GGML_OP_MUL_MAT_ID && place == 0) {  // every expert that a row could have chosen
    return std::min(source->ne[2], ggml_nelements(node->src[2])) * source->nb[2];
  }
  return is_product(node) && place == 1 && is_quantised ? quantised_rows(node) : size_of(source);
}

// Returns the operands that come from outside these nodes, and the last node's result.
int64_t operands_and_result(const std::vector<ggml_tensor *> &nodes, bool is_quantised) {
  std::set<const ggml_tensor *> seen(nodes.begin(), nodes.end());
  const ggml_tensor *last = nodes.back();
  const ggml_tensor *written = last->op == GGML_OP_SET_ROWS ? last->src[0] : last;
  int64_t total = ggml_row_size(last->type, ggml_nelements(written));
  for (const ggml_tensor *node : nodes) {
    for (int place = 0; place < GGML_MAX_SRC && !ggml_op_is_empty(node->op); place++) {
      if (node->src[place] && seen.insert(node->src[place]).second) {
        total += bytes_read(node, place, is_quantised);
      }
    }
  }
  return total;
}

void count(const Operation &operation, const std::vector<ggml_tensor *> &nodes, Counts *counts) {
  const ggml_tensor *first = nodes.front();
  bool is_quantised = false;
  for (const std::string &mangled : operation.kernels) {
    const std::string kernel = plain_name(mangled);
    int64_t bytes = 0;
    if (starts_with(kernel, "quantize_") && is_product(first)) {
      is_quantised = true;
      bytes = size_of(first->src[1]) + quantised_rows(first);
    } else if (starts_with(kernel, "convert_") && is_product(first)) {
      bytes = 6 * std::max(ggml_nelements(first->src[1]), ggml_nelements(first));
    } else if (!HELPERS.count(kernel)) {
      bytes = operands_and_result(nodes, is_quantised);
    }
    if (mangled.find("soft_max_f32ILb0E") != std::string::npos) {
      bytes *= 3;  // a row that shared memory cannot hold is read and written three times
    }
    if (kernel == "mul_mat_q" && first->op == GGML_OP_MUL_MAT_ID) {
      // Its second template argument is the number of rows that a tile holds.
      const int rows = std::stoi(mangled.substr(mangled.find("ELi") + 3));
      (*counts)["expert products in tiles of " + std::to_string(rows)]++;
    }
    (*counts)["launches"]++;
    (*counts)["launches of " + kernel]++;
    (*counts)["bytes_moved"] += bytes;
    (*counts)["bytes of " + kernel] += bytes;
  }
}

}  // namespace

void count_launch(const std::string &kernel) {
  state().captured++;
  if (operations.empty()) {
    state().counts["launches"]++;
    state().counts["launches of " + plain_name(kernel)]++;
  } else {
    operations.back().kernels.push_back(kernel);
  }
}

Counts count_launches(const ggml_cgraph *graph, const std::function<void()> &run) {
  run();
  Counts counts;
  for (size_t index = 0; index < operations.size(); index++) {
    const bool is_last = index + 1 == operations.size();
    const int end = is_last ? graph->n_nodes : operations[index + 1].first_node;
    std::vector<ggml_tensor *> nodes(graph->nodes + operations[index].first_node,
                                     graph->nodes + end);
    while (ggml_op_is_empty(nodes.back()->op)) {  // these views belong to the next operation
      nodes.pop_back();
    }
    count(operations[index], nodes, &counts);
  }
  operations.clear();
  return counts;
}

extern "C" void standin_begin_operation(int node) { operations.push_back({node, {}}); }

}  // namespace standin
