// Copies and fills of the fake driver. Addresses are checked when queued and again when run.
#include <algorithm>
#include <cstring>

#include "machine.h"

using namespace fake;

namespace {

CUdeviceptr number(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

template <class Word>
CUresult fill(CUdeviceptr to, Word value, size_t count, CUstream stream) {
  Locked locked;
  const size_t size = count * sizeof(Word);
  if (!size) return CUDA_SUCCESS;
  if (is_read_only(to)) return CUDA_ERROR_INVALID_VALUE;
  const Place place = place_of(to, size);
  if (place == Place::kInvalid || place == Place::kPageable) return CUDA_ERROR_INVALID_VALUE;
  return submit(stream, [=] {
    if (place_of(to, size) != place) return CUDA_ERROR_ILLEGAL_ADDRESS;
    std::fill_n(reinterpret_cast<Word*>(to), count, value);
    return CUDA_SUCCESS;
  });
}

}  // namespace

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  Locked locked;
  if (!size) return CUDA_SUCCESS;
  if (is_read_only(to)) return CUDA_ERROR_INVALID_VALUE;
  const Place target = place_of(to, size), source = place_of(from, size);
  if (target == Place::kInvalid || source == Place::kInvalid) return CUDA_ERROR_INVALID_VALUE;
  const Work copy = [=] {
    if (place_of(to, size) != target || place_of(from, size) != source) {
      return CUDA_ERROR_ILLEGAL_ADDRESS;
    }
    std::memmove(reinterpret_cast<void*>(to), reinterpret_cast<const void*>(from), size);
    if ((target == Place::kDevice) != (source == Place::kDevice)) {
      machine().counters[target == Place::kDevice ? "bytes_to_device" : "bytes_to_host"] +=
          static_cast<long long>(size);
    }
    return CUDA_SUCCESS;
  };
  const bool pageable = target == Place::kPageable || source == Place::kPageable;
  return pageable ? submit_and_wait(stream, copy) : submit(stream, copy);
}

CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, size_t size) {
  return cuMemcpyAsync(to, from, size, nullptr);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t size, CUstream stream) {
  return cuMemcpyAsync(to, number(from), size, stream);
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t size, CUstream stream) {
  return cuMemcpyAsync(number(to), from, size, stream);
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t size) {
  return cuMemcpy(to, number(from), size);
}

CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t size) {
  return cuMemcpy(number(to), from, size);
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t count, CUstream stream) {
  return fill(to, value, count, stream);
}

CUresult cuMemsetD32Async(CUdeviceptr to, unsigned value, size_t count, CUstream stream) {
  return fill(to, value, count, stream);
}
