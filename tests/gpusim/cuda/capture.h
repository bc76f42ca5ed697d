// The capture of a CUDA graph, as far as it restricts other calls.
#pragma once
#include "cuda/process.h"

namespace gpusim {

// Work for such a stream is dropped: graphs are never replayed.
bool is_captured(cudaStream_t stream);
// What asking about or waiting for the GPU's progress returns. During a capture that fails, and spoils the capture.
cudaError_t check_capture();

}  // namespace gpusim
