// Streams, events and CUDA graphs. A graph is only the number of launches in it.
#include "./state.h"

namespace standin {
namespace {

int64_t &launches_in(void *graph) { return *static_cast<int64_t *>(graph); }
bool is_capturing(cudaStream_t stream) { return stream && stream == state().capturing; }

}  // namespace

extern "C" {

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned) {
  *stream = reinterpret_cast<cudaStream_t>(new char);
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  delete reinterpret_cast<char *>(stream);
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  state().counts["synchronisations"]++;
  return is_capturing(stream) ? illegal("synchronisation during a capture") : cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() { return cudaStreamSynchronize(state().capturing); }
cudaError_t cudaEventSynchronize(cudaEvent_t) { return cudaStreamSynchronize(nullptr); }

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned) {
  *event = reinterpret_cast<cudaEvent_t>(&state());
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t) { return cudaSuccess; }
cudaError_t cudaEventRecord(cudaEvent_t, cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamWaitEvent(cudaStream_t, cudaEvent_t, unsigned) { return cudaSuccess; }

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus *status) {
  *status = is_capturing(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  state().capturing = stream;
  state().captured = 0;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t *graph) {
  state().counts["captures"]++;
  state().capturing = nullptr;
  *graph = reinterpret_cast<cudaGraph_t>(new int64_t(state().captured));
  return cudaSuccess;
}

cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t *, size_t *count) {
  *count = 0;
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t *instance, cudaGraph_t graph, Flags) {
  *instance = reinterpret_cast<cudaGraphExec_t>(new int64_t(launches_in(graph)));
  return cudaSuccess;
}

cudaError_t cudaGraphExecUpdate(cudaGraphExec_t instance, cudaGraph_t graph,
                                cudaGraphExecUpdateResultInfo *) {
  if (launches_in(instance) != launches_in(graph)) {
    return state().error = cudaErrorGraphExecUpdateFailure;
  }
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t, cudaStream_t) {
  state().counts["cuda_graphs"]++;
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete &launches_in(graph);
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t instance) {
  delete &launches_in(instance);
  return cudaSuccess;
}

}  // extern "C"
}  // namespace standin
