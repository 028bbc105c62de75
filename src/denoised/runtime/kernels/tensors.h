// ggml's tensors, and how the threads share an operation on one.
#pragma once

#include <cstddef>
#include <cstdint>

// The fields of ggml_tensor that we read.
struct Tensor {
  int type;
  void *buffer;
  int64_t ne[4];
  size_t nb[4];
  int op, op_params[16], flags;
  Tensor *src[10], *view_src;
  size_t view_offs;
  char *data;

  int64_t rows() const { return ne[1] * ne[2]; }

  // Rows are counted through the second axis, and then the third.
  float *row(int64_t index) const {
    return reinterpret_cast<float *>(data + index % ne[1] * nb[1] + index / ne[1] * nb[2]);
  }
};

// How many units it takes to hold the total.
constexpr int64_t count_of(int64_t total, int64_t unit) { return (total + unit - 1) / unit; }

constexpr int64_t rounded_up(int64_t total, int64_t unit) { return count_of(total, unit) * unit; }

// Calls the function with each index below `count` that belongs to this thread.
template <class Function>
void for_own_share(int64_t count, int thread, int threads, Function function) {
  const int64_t end = count * (thread + 1) / threads;
  for (int64_t index = count * thread / threads; index < end; index++) {
    function(index);
  }
}

// Calls the function with the format that stands for this ggml type. Returns whether there is one.
template <class Function, class... Format>
bool with_one_of(int type, Function function, Format... formats) {
  return ((formats.TYPE == type && (function(formats), true)) || ...);
}
