#include "cuda/capture.h"

#include <atomic>
#include <thread>
#include <utility>

namespace gpusim {
namespace {

std::atomic<cudaStream_t> captured;
std::atomic<bool> spoilt;
std::atomic<unsigned long long> captures;
std::thread::id capturer;
cudaStreamCaptureMode capture_mode;
thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;
char graph;  // only its address is used

}  // namespace

bool is_captured(cudaStream_t stream) { return stream && stream == captured; }

cudaError_t check_capture() {
  if (!captured || thread_mode == cudaStreamCaptureModeRelaxed) return cudaSuccess;
  bool own = capturer == std::this_thread::get_id() && capture_mode != cudaStreamCaptureModeRelaxed;
  bool anyones = capture_mode == cudaStreamCaptureModeGlobal && thread_mode == cudaStreamCaptureModeGlobal;
  if (!own && !anyones) return cudaSuccess;
  spoilt = true;
  return cudaErrorStreamCaptureUnsupported;
}

EXPORT cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, thread_mode);
  return cudaSuccess;
}

EXPORT cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  TRY(enter());
  if (!stream || captured) return fail(cudaErrorStreamCaptureUnsupported);
  capturer = std::this_thread::get_id(), capture_mode = mode, spoilt = false, captures++, captured = stream;
  return cudaSuccess;
}

EXPORT cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* made) {
  if (!is_captured(stream)) return fail(cudaErrorIllegalState);
  captured = nullptr;
  *made = spoilt ? nullptr : reinterpret_cast<cudaGraph_t>(&graph);
  return spoilt ? fail(cudaErrorStreamCaptureInvalidated) : cudaSuccess;
}

EXPORT cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  TRY(enter());
  *status = !is_captured(stream) ? cudaStreamCaptureStatusNone
            : spoilt             ? cudaStreamCaptureStatusInvalidated
                                 : cudaStreamCaptureStatusActive;
  return cudaSuccess;
}

EXPORT cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                            unsigned long long* id, cudaGraph_t* made, const cudaGraphNode_t**,
                                            const cudaGraphEdgeData**, size_t*) {
  if (id) *id = captures;
  if (made) *made = reinterpret_cast<cudaGraph_t>(&graph);
  return cudaStreamIsCapturing(stream, status);
}

EXPORT cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t*, size_t* count) { return *count = 1, cudaSuccess; }
EXPORT cudaError_t cudaGraphDestroy(cudaGraph_t) { return cudaSuccess; }
EXPORT cudaError_t cudaGraphExecDestroy(cudaGraphExec_t) { return cudaSuccess; }

EXPORT cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* runnable, cudaGraph_t, unsigned long long) {
  *runnable = reinterpret_cast<cudaGraphExec_t>(&graph);
  return cudaSuccess;
}

}  // namespace gpusim
