// A stand-in for libcudart, libcuda and libcublas, under ggml's real CUDA host code.
// Kernels compute nothing: they are checked against CUDA's limits, and counted.
//
// STANDIN_GPUS lists the cards: "h100", "4090,4090", or "4090:12000" for another size in MiB.
// STANDIN_TRACE names a file that gets a line for each allocation and each graph.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

struct ggml_cgraph;

namespace standin {

using Flags = unsigned long long;  // NOLINT(runtime/int): as CUDA declares them

using Counts = std::map<std::string, int64_t>;

constexpr size_t MIB = 1 << 20;
constexpr size_t LARGEST_COPY = MIB;  // larger uploads are counted, and not made

struct Card {
  std::string name;
  int major, minor, processors;
  size_t shared_memory, total;
  size_t used;  // it starts at about what a CUDA context takes
};

struct State {
  State();

  std::vector<Card> cards;
  int current = 0;
  cudaError_t error = cudaSuccess;
  cudaStream_t capturing = nullptr;
  int64_t captured = 0;  // launches in the graph that is being captured
  Counts counts;

  Card &card() { return cards[current]; }
};

// A function, because kernels register themselves before our globals are constructed.
State &state();

// Fails a call as CUDA would, and says why on stderr.
cudaError_t illegal(const std::string &what, cudaError_t error = cudaErrorInvalidValue);

// Lets another process follow a server's engine, whose counts it cannot take.
void trace(const std::string &line);

// Takes a kernel's name as the compiler mangles it, or else a plain name.
void count_launch(const std::string &kernel);

// Returns the counts of the launches that `run` makes for this graph. A replay makes none.
Counts count_launches(const ggml_cgraph *graph, const std::function<void()> &run);

// Where the bytes of a device range are kept, or null unless it lies within one allocation.
char *backing(const void *address, size_t size);

}  // namespace standin

extern "C" void standin_missing(const char *name);
