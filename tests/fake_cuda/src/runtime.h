// Shared by the files of the fake libcudart. Its error codes are the driver's: they agree for
// every error that the fake returns.
#pragma once

#include "machine.h"

namespace fake {

// Keeps an error for cudaGetLastError.
CUresult remember(CUresult result);

// Like the real runtime, gives a thread without a context device 0's.
inline CUresult implicit_context() { return current_device() < 0 ? use_device(0) : CUDA_SUCCESS; }

}  // namespace fake

#define RUN(call) (fake::implicit_context(), fake::remember(call))
