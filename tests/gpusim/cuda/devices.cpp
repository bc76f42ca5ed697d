// The runtime's calls about devices and errors.
#include <dlfcn.h>

#include <cstring>
#include <utility>

#include "cuda/process.h"

namespace gpusim {
namespace {

// torch counts devices before it first uses one, and is fully loaded by then: the moment to replace its kernels.
void load_aten_kernels() {
  if (dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD) && !dlopen("libgpusim_aten.so", RTLD_NOW))
    fprintf(stderr, "gpusim: %s\n", dlerror()), abort();
}

struct ErrorText {
  cudaError_t error;
  const char *name, *text;
};

ErrorText describe(cudaError_t error) {
#define NAMED(error, text) {error, #error, text}
  static const ErrorText known[] = {
      NAMED(cudaSuccess, "no error"),
      NAMED(cudaErrorInvalidValue, "invalid argument"),
      NAMED(cudaErrorMemoryAllocation, "out of memory"),
      NAMED(cudaErrorInitializationError, "initialization error"),
      NAMED(cudaErrorNoDevice, "no CUDA-capable device is detected"),
      NAMED(cudaErrorInvalidDevice, "invalid device ordinal"),
      NAMED(cudaErrorInvalidResourceHandle, "invalid resource handle"),
      NAMED(cudaErrorNotReady, "device not ready"),
      NAMED(cudaErrorIllegalAddress, "an illegal memory access was encountered"),
      NAMED(cudaErrorAssert, "device-side assert triggered"),
      NAMED(cudaErrorLaunchFailure, "unspecified launch failure"),
      NAMED(cudaErrorStreamCaptureUnsupported, "operation not permitted when stream is capturing"),
      NAMED(cudaErrorStreamCaptureInvalidated, "operation failed due to a previous error during capture"),
  };
  for (const ErrorText& entry : known)
    if (entry.error == error) return entry;
  return NAMED(cudaErrorNotSupported, "gpusim does not simulate this");
}

}  // namespace

EXPORT const char* cudaGetErrorName(cudaError_t error) { return describe(error).name; }
EXPORT const char* cudaGetErrorString(cudaError_t error) { return describe(error).text; }
EXPORT cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
EXPORT cudaError_t cudaPeekAtLastError() { return last_error; }
EXPORT cudaError_t cudaDriverGetVersion(int* version) { return *version = kCudaVersion, cudaSuccess; }
EXPORT cudaError_t cudaRuntimeGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }

EXPORT cudaError_t cudaGetDeviceCount(int* count) {
  *count = 0;
  TRY(start());
  load_aten_kernels();
  *count = device_count();
  return cudaSuccess;
}

EXPORT cudaError_t cudaGetDevice(int* device) {
  TRY(start());
  *device = current_device;
  return cudaSuccess;
}

// Since CUDA 12 this makes a context at once.
EXPORT cudaError_t cudaSetDevice(int device) {
  TRY(make_context(device));
  current_device = device;
  return cudaSuccess;
}

EXPORT cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  TRY(check_device(device));
  cudaDeviceProp& p = *properties = {};
  strcpy(p.name, kGpuName);
  memcpy(p.uuid.bytes, uuid_bytes(gpu_of(device)).data(), sizeof p.uuid.bytes);
  p.pciBusID = gpu_of(device) + 1;
  p.totalGlobalMem = capacity();
  p.major = 8;
  p.multiProcessorCount = 8;
  p.warpSize = 32;
  p.maxThreadsPerBlock = p.maxThreadsDim[0] = p.maxThreadsDim[1] = p.maxThreadsDim[2] = 1024;
  p.maxThreadsPerMultiProcessor = 2048;
  p.maxGridSize[0] = p.maxGridSize[1] = p.maxGridSize[2] = 65535;
  p.sharedMemPerBlock = p.sharedMemPerBlockOptin = p.sharedMemPerMultiprocessor = 48 << 10;
  p.unifiedAddressing = 1;
  return cudaSuccess;
}

EXPORT cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  TRY(check_device(device));
  *value = attribute == cudaDevAttrComputeCapabilityMajor ? 8 : attribute == cudaDevAttrClockRate ? 1'000'000 : 0;
  return cudaSuccess;
}

EXPORT cudaError_t cudaDeviceGetPCIBusId(char* text, int length, int device) {
  TRY(check_device(device));
  snprintf(text, length, "%s", bus_id(gpu_of(device)).c_str());
  return cudaSuccess;
}

// With peer access torch would copy between devices by a kernel of its own.
EXPORT cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return *can = 0, cudaSuccess; }

EXPORT cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  TRY(enter());
  *least = 0, *greatest = -5;
  return cudaSuccess;
}

}  // namespace gpusim
