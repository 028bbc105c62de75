// The cards, errors, and the counts that the dry run reads.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <sstream>
#include <string>
#include <utility>

#include "./state.h"

namespace standin {

State::State() {
  const char *given = getenv("STANDIN_GPUS");
  std::stringstream list(given ? given : "h100");
  for (std::string each; getline(list, each, ',');) {
    const Card h100{"Stand-in H100", 9, 0, 132, 232448, 81080 * MIB, 530 * MIB};
    const Card rtx4090{"Stand-in RTX 4090", 8, 9, 128, 101376, 24200 * MIB, 400 * MIB};
    cards.push_back(each.rfind("h100", 0) == 0 ? h100 : rtx4090);
    if (size_t colon = each.find(':'); colon != std::string::npos) {
      cards.back().total = std::stol(each.substr(colon + 1)) * MIB;
    }
  }
}

State &state() {
  static State *only = new State;
  return *only;
}

cudaError_t illegal(const std::string &what, cudaError_t error) {
  fprintf(stderr, "stand-in: illegal %s\n", what.c_str());
  state().counts["illegal"]++;
  trace("illegal");
  return state().error = error;
}

void trace(const std::string &line) {
  static const char *path = getenv("STANDIN_TRACE");
  static FILE *file = path ? fopen(path, "a") : nullptr;
  if (file) {
    fprintf(file, "%s\n", line.c_str());
    fflush(file);
  }
}

}  // namespace standin

using standin::state;

extern "C" {

// The counts since the last call, as JSON.
const char *standin_take_counts() {
  static std::string json;
  json = "{";
  for (const auto &[name, count] : std::exchange(state().counts, {})) {
    json += (json.size() > 1 ? ", \"" : "\"") + name + "\": " + std::to_string(count);
  }
  return (json += "}").c_str();
}

void standin_missing(const char *name) {
  fprintf(stderr, "stand-in: %s is missing; add it in harness/cuda\n", name);
  abort();
}

cudaError_t cudaGetDeviceCount(int *count) {
  *count = state().cards.size();
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int *index) {
  *index = state().current;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int index) {
  state().current = index;
  state().counts["opened CUDA" + std::to_string(index)] = 1;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int *version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int *can, int, int) {
  *can = 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char *id, int size, int index) {
  snprintf(id, size, "ffff:%02x:00.0", index + 1);  // no real card's, or NVML would read that
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *found, int index) {
  const auto &card = state().cards[index];
  *found = {};
  snprintf(found->name, sizeof(found->name), "%s", card.name.c_str());
  found->major = card.major;
  found->minor = card.minor;
  found->multiProcessorCount = card.processors;
  found->totalGlobalMem = card.total;
  found->sharedMemPerBlock = 49152;
  found->sharedMemPerBlockOptin = card.shared_memory;
  found->warpSize = 32;
  found->pciBusID = index + 1;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr which, int index) {
  const auto &card = state().cards[index];
  const std::map<cudaDeviceAttr, int> known = {
      {cudaDevAttrCooperativeLaunch, 1},
      {cudaDevAttrMaxGridDimX, INT32_MAX},
      {cudaDevAttrMultiProcessorCount, card.processors},
      {cudaDevAttrComputeCapabilityMajor, card.major},
      {cudaDevAttrComputeCapabilityMinor, card.minor},
  };
  if (!known.count(which)) {
    standin_missing(("the device attribute " + std::to_string(which)).c_str());
  }
  *value = known.at(which);
  return cudaSuccess;
}

cudaError_t cudaPeekAtLastError() { return state().error; }
cudaError_t cudaGetLastError() { return std::exchange(state().error, cudaSuccess); }

const char *cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorMemoryAllocation ? "out of memory" : "invalid argument";
}

}  // extern "C"
