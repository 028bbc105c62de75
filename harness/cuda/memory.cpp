// Allocations, copies, and the virtual memory of which ggml makes its pools.
#include <cuda.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>

#include "./state.h"

namespace standin {
namespace {

constexpr size_t PAGE = 4096, GRANULARITY = 2 * MIB;

struct Block {
  size_t size;
  int card;
};
std::map<char *, Block> blocks;

char *bytes(const void *address) { return static_cast<char *>(const_cast<void *>(address)); }
size_t rounded_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

bool take(int index, size_t size) {
  Card &card = state().cards[index];
  if (card.used + size > card.total) {
    trace("refused");
    return false;
  }
  card.used += size;
  trace("used " + std::to_string(card.used));
  return true;
}

// A device address faults if the host touches it. Its bytes lie in a lazy mapping behind it.
char *reserve(size_t size) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  char *start = bytes(mmap(nullptr, 2 * size, PROT_NONE, flags, -1, 0));
  if (start == MAP_FAILED || mprotect(start + size, size, PROT_READ | PROT_WRITE)) {
    perror("stand-in");
    abort();
  }
  blocks[start] = {size, state().current};
  return start;
}

void release(char *start) {
  munmap(start, 2 * blocks.at(start).size);
  blocks.erase(start);
}

}  // namespace

char *backing(const void *address, size_t size) {
  auto after = blocks.upper_bound(bytes(address));
  if (after == blocks.begin()) {
    return nullptr;
  }
  const auto &[start, block] = *--after;
  return bytes(address) + size <= start + block.size ? bytes(address) + block.size : nullptr;
}

extern "C" {

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
  state().counts["opened CUDA" + std::to_string(state().current)] = 1;
  *total = state().card().total;
  *free = *total - state().card().used;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void **address, size_t size) {
  size = rounded_up(size, GRANULARITY);
  if (!take(state().current, size)) {
    return state().error = cudaErrorMemoryAllocation;
  }
  *address = size ? reserve(size) : nullptr;
  return cudaSuccess;
}

cudaError_t cudaFree(void *address) {
  if (address) {
    const Block block = blocks.at(bytes(address));
    state().cards[block.card].used -= block.size;
    release(bytes(address));
  }
  return cudaSuccess;
}

cudaError_t cudaMallocHost(void **address, size_t size) {
  *address = aligned_alloc(PAGE, rounded_up(size, PAGE));
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void *address) {
  free(address);
  return cudaSuccess;
}

cudaError_t cudaMemcpy2DAsync(void *to, size_t to_pitch, const void *from, size_t from_pitch,
                              size_t width, size_t rows, cudaMemcpyKind kind, cudaStream_t) {
  if (!width || !rows) {
    return cudaSuccess;
  }
  const bool up = kind == cudaMemcpyHostToDevice, down = kind == cudaMemcpyDeviceToHost;
  state().counts[up ? "bytes_up" : down ? "bytes_down" : "bytes_copied"] += width * rows;
  if (!up && !down) {
    count_launch("cudaMemcpy");
  }
  const auto [narrow, wide] = std::minmax(to_pitch, from_pitch);
  if (rows > 1 && (width > narrow || wide > INT32_MAX)) {
    return illegal("pitch");
  }
  char *target = down ? bytes(to) : backing(to, to_pitch * (rows - 1) + width);
  const char *source = up ? bytes(from) : backing(from, from_pitch * (rows - 1) + width);
  if (!target || !source) {
    return illegal("copy outside an allocation");
  }
  if (down || width * rows <= LARGEST_COPY) {
    for (size_t row = 0; row < rows; row++) {
      memmove(target + row * to_pitch, source + row * from_pitch, width);
    }
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return cudaMemcpy2DAsync(to, 0, from, 0, size, 1, kind, stream);
}

cudaError_t cudaMemcpyPeerAsync(void *to, int, const void *from, int, size_t size,
                                cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, stream);
}

cudaError_t cudaMemsetAsync(void *address, int value, size_t size, cudaStream_t) {
  char *data = backing(address, size);
  if (!data) {
    return size ? illegal("memset outside an allocation") : cudaSuccess;
  }
  count_launch("cudaMemset");
  if (size <= LARGEST_COPY) {
    memset(data, value, size);
  } else if (!value && reinterpret_cast<size_t>(data) % PAGE == 0) {
    madvise(data, size / PAGE * PAGE, MADV_DONTNEED);  // zeroes them, and takes no memory
  }
  return cudaSuccess;
}

cudaError_t cudaMemset(void *address, int value, size_t size) {
  return cudaMemsetAsync(address, value, size, nullptr);
}

CUresult cuDeviceGet(CUdevice *device, int index) {
  *device = index;
  return CUDA_SUCCESS;
}

// ggml asks only whether there is virtual memory.
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute, CUdevice) {
  *value = 1;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult, const char **text) {
  *text = "out of memory";
  return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationGranularity(size_t *size, const CUmemAllocationProp *,
                                       CUmemAllocationGranularity_flags) {
  *size = GRANULARITY;
  return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr *address, size_t size, size_t, CUdeviceptr, Flags) {
  *address = reinterpret_cast<CUdeviceptr>(reserve(size));
  return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t) {
  release(reinterpret_cast<char *>(address));
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *, size_t size, const CUmemAllocationProp *where,
                     Flags) {
  return take(where->location.id, size) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t size) {
  state().cards[blocks.at(reinterpret_cast<char *>(address)).card].used -= size;
  return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr, size_t, size_t, CUmemGenericAllocationHandle, Flags) {
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle) { return CUDA_SUCCESS; }

CUresult cuMemSetAccess(CUdeviceptr, size_t, const CUmemAccessDesc *, size_t) {
  return CUDA_SUCCESS;
}

}  // extern "C"
}  // namespace standin
