// Calls that torch may make and that are not simulated. Left out, they would reach NVIDIA's libraries with our handles.
#include <cstdio>

#include "cuda/process.h"

#define REFUSE(name, error)                                    \
  EXPORT int refuse_##name() __asm__(#name);                   \
  int refuse_##name() {                                        \
    fputs("gpusim: " #name " is not simulated\n", stderr);     \
    return error;                                              \
  }
#define CUDA(name) REFUSE(name, gpusim::fail(cudaErrorNotSupported))
#define NCCL(name) REFUSE(name, 5 /* ncclInvalidUsage */)

CUDA(cudaFuncGetAttributes)
CUDA(cudaFuncSetAttribute)
CUDA(cudaGraphLaunch)
CUDA(cudaIpcGetEventHandle)
CUDA(cudaIpcGetMemHandle)
CUDA(cudaLaunchCooperativeKernel)
CUDA(cudaMallocAsync)
CUDA(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags)
CUDA(cudaStreamAddCallback)
NCCL(ncclCommGetUniqueId)
NCCL(ncclCommGrow)
NCCL(ncclCommMemStats)
NCCL(ncclCommRegister)
NCCL(ncclCommResume)
NCCL(ncclCommRevoke)
NCCL(ncclCommShrink)
NCCL(ncclCommSuspend)
NCCL(ncclCommWindowRegister)
NCCL(ncclDevCommCreate)
NCCL(ncclGroupSimulateEnd)
NCCL(ncclMemAlloc)
