// Launches of kernels and of cuBLAS, held against the limits that CUDA documents.
#include <cublas_v2.h>

#include <algorithm>
#include <string>
#include <unordered_map>

#include "./state.h"

namespace standin {
namespace {

using std::to_string;
using Stride = long long;  // NOLINT(runtime/int): as cuBLAS declares it

constexpr size_t USUAL_SHARED_MEMORY = 49152;

struct Kernel {
  std::string name;
  int most_threads;
  size_t allowed_shared_memory[16] = {};  // on each card
};

auto &kernels() {
  static std::unordered_map<const void *, Kernel> registered;
  return registered;
}

struct Configuration {
  dim3 grid, block;
  size_t shared_memory;
  void *stream;
} pushed;

std::string text(dim3 size) {
  return to_string(size.x) + "x" + to_string(size.y) + "x" + to_string(size.z);
}

cudaError_t launch(const void *function, dim3 grid, dim3 block, size_t shared, cudaStream_t) {
  const Kernel &kernel = kernels().at(function);
  const int threads = block.x * block.y * block.z;
  const size_t allowed = kernel.allowed_shared_memory[state().current];
  count_launch(kernel.name);
  const bool grid_fits =
      grid.x && grid.y && grid.z && grid.x <= INT32_MAX && std::max(grid.y, grid.z) <= UINT16_MAX;
  const bool block_fits = threads > 0 && threads <= kernel.most_threads && block.z <= 64;
  if (grid_fits && block_fits && shared <= std::max(USUAL_SHARED_MEMORY, allowed)) {
    return cudaSuccess;
  }
  return illegal("launch of " + kernel.name + ": grid " + text(grid) + ", block " + text(block) +
                     ", shared memory " + to_string(shared),
                 cudaErrorInvalidConfiguration);
}

// A cuBLAS handle is its stream.
cudaStream_t &stream_of(cublasHandle_t handle) { return *reinterpret_cast<cudaStream_t *>(handle); }

cublasStatus_t gemm(cublasHandle_t, bool a_transposed, bool b_transposed, int m, int n, int k,
                    int lda, int ldb, int ldc, int batches = 1) {
  count_launch("cuBLAS");
  if (std::min({m, n, k, batches}) >= 0 && lda >= std::max(1, a_transposed ? k : m) &&
      ldb >= std::max(1, b_transposed ? n : k) && ldc >= std::max(1, m)) {
    return CUBLAS_STATUS_SUCCESS;
  }
  illegal("product of " + text(dim3(m, n, k)));
  return CUBLAS_STATUS_INVALID_VALUE;
}

}  // namespace

extern "C" {

// The calls that nvcc itself writes.

void **__cudaRegisterFatBinary(void *) {
  static void *handle;
  return &handle;
}

void __cudaRegisterFatBinaryEnd() {}
void __cudaUnregisterFatBinary() {}
void __cudaRegisterVar() {}
char __cudaInitModule() { return 1; }

void __cudaRegisterFunction(void **, const char *function, char *, const char *name, int threads) {
  kernels()[function] = {name, threads > 0 ? threads : 1024};
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void *stream) {
  pushed = {grid, block, shared, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, void **stream) {
  *grid = pushed.grid;
  *block = pushed.block;
  *shared = pushed.shared_memory;
  *stream = pushed.stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void **kernel, const void *function) {
  *kernel = function;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void *function, dim3 grid, dim3 block, void **, size_t shared,
                               cudaStream_t stream) {
  return launch(function, grid, block, shared, stream);
}

// The runtime.

cudaError_t cudaLaunchKernel(const void *function, dim3 grid, dim3 block, void **, size_t shared,
                             cudaStream_t stream) {
  return launch(function, grid, block, shared, stream);
}

cudaError_t cudaLaunchCooperativeKernel(const void *function, dim3 grid, dim3 block, void **,
                                        size_t shared, cudaStream_t stream) {
  return launch(function, grid, block, shared, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *how, const void *function, void **) {
  return launch(function, how->gridDim, how->blockDim, how->dynamicSmemBytes, how->stream);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *found, const void *) {
  *found = {};
  found->maxThreadsPerBlock = 1024;
  found->ptxVersion = found->binaryVersion = 10 * state().card().major + state().card().minor;
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void *function, cudaFuncAttribute which, int value) {
  if (which != cudaFuncAttributeMaxDynamicSharedMemorySize) {
    return cudaSuccess;
  }
  Kernel &kernel = kernels().at(function);
  if (static_cast<size_t>(value) > state().card().shared_memory) {
    return illegal("shared memory of " + to_string(value) + " for " + kernel.name);
  }
  kernel.allowed_shared_memory[state().current] = value;
  return cudaSuccess;
}

// A guess: the true answer depends on the kernel's registers.
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *,
                                                                   int threads, size_t shared,
                                                                   unsigned) {
  const int by_memory = (state().card().shared_memory + 1024) / (shared + 1024);
  *blocks = std::min({2, 1536 / threads, by_memory});
  return cudaSuccess;
}

// cuBLAS.

cublasStatus_t cublasCreate(cublasHandle_t *handle) {
  *handle = reinterpret_cast<cublasHandle_t>(new cudaStream_t());
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy(cublasHandle_t handle) {
  delete &stream_of(handle);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
  stream_of(handle) = stream;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetMathMode(cublasHandle_t, cublasMath_t) { return CUBLAS_STATUS_SUCCESS; }
cublasStatus_t cublasSetWorkspace(cublasHandle_t, void *, size_t) { return CUBLAS_STATUS_SUCCESS; }
const char *cublasGetStatusString(cublasStatus_t) { return "invalid value"; }

cublasStatus_t cublasSgemm(cublasHandle_t handle, cublasOperation_t a, cublasOperation_t b, int m,
                           int n, int k, const float *, const float *, int lda, const float *,
                           int ldb, const float *, float *, int ldc) {
  return gemm(handle, a, b, m, n, k, lda, ldb, ldc);
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t a, cublasOperation_t b, int m,
                            int n, int k, const void *, const void *, cudaDataType, int lda,
                            const void *, cudaDataType, int ldb, const void *, void *, cudaDataType,
                            int ldc, cublasComputeType_t, cublasGemmAlgo_t) {
  return gemm(handle, a, b, m, n, k, lda, ldb, ldc);
}

cublasStatus_t cublasGemmBatchedEx(cublasHandle_t handle, cublasOperation_t a, cublasOperation_t b,
                                   int m, int n, int k, const void *, const void *const *,
                                   cudaDataType, int lda, const void *const *, cudaDataType,
                                   int ldb, const void *, void *const *, cudaDataType, int ldc,
                                   int batches, cublasComputeType_t, cublasGemmAlgo_t) {
  return gemm(handle, a, b, m, n, k, lda, ldb, ldc, batches);
}

cublasStatus_t cublasGemmStridedBatchedEx(cublasHandle_t handle, cublasOperation_t a,
                                          cublasOperation_t b, int m, int n, int k, const void *,
                                          const void *, cudaDataType, int lda, Stride, const void *,
                                          cudaDataType, int ldb, Stride, const void *, void *,
                                          cudaDataType, int ldc, Stride, int batches,
                                          cublasComputeType_t, cublasGemmAlgo_t) {
  return gemm(handle, a, b, m, n, k, lda, ldb, ldc, batches);
}

}  // extern "C"
}  // namespace standin
