// CUDA IPC in the fake libcudart. As on hardware, only cudaMalloc's memory can be exported.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>

#include "runtime.h"

using namespace fake;

namespace {

struct Exported {
  pid_t process;
  int file;
  size_t size;
  ino_t inode;  // tells apart allocations that reuse a file number: torch caches by handle
};
static_assert(sizeof(Exported) <= sizeof(CUipcMemHandle));

void map_file(CUdeviceptr address, size_t size, int file) {
  mmap(reinterpret_cast<void*>(address), size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file,
       0);
}

CUresult export_memory(CUipcMemHandle* handle, CUdeviceptr address) {
  Locked locked;
  const auto found = machine().mappings.find(address);
  if (found == machine().mappings.end() || !found->second.plain) return CUDA_ERROR_INVALID_VALUE;
  Mapping& mapping = found->second;
  if (mapping.ipc_file < 0) {
    mapping.ipc_file = memfd_create("fake-cuda-ipc", MFD_CLOEXEC);
    if (write(mapping.ipc_file, reinterpret_cast<void*>(address), mapping.size) !=
        static_cast<ssize_t>(mapping.size)) {
      return CUDA_ERROR_OUT_OF_MEMORY;
    }
    map_file(address, mapping.size, mapping.ipc_file);
  }
  struct stat file;
  fstat(mapping.ipc_file, &file);
  const Exported exported{getpid(), mapping.ipc_file, mapping.size, file.st_ino};
  *handle = {};
  std::memcpy(handle, &exported, sizeof exported);
  return CUDA_SUCCESS;
}

CUresult import_memory(CUdeviceptr* address, const CUipcMemHandle& handle) {
  Exported exported;
  std::memcpy(&exported, &handle, sizeof exported);
  if (exported.process == getpid()) return CUDA_ERROR_INVALID_CONTEXT;
  const std::string path =
      "/proc/" + std::to_string(exported.process) + "/fd/" + std::to_string(exported.file);
  const int file = open(path.c_str(), O_RDWR | O_CLOEXEC);
  if (file < 0) return CUDA_ERROR_INVALID_HANDLE;
  const CUresult result = cuMemAlloc(address, exported.size);
  if (!result) map_file(*address, exported.size, file);
  close(file);
  return result;
}

}  // namespace

extern "C" {

int cudaIpcGetMemHandle(CUipcMemHandle* handle, CUdeviceptr address) {
  return RUN(export_memory(handle, address));
}

int cudaIpcOpenMemHandle(CUdeviceptr* address, CUipcMemHandle handle, unsigned) {
  return RUN(import_memory(address, handle));
}

int cudaIpcCloseMemHandle(CUdeviceptr address) { return RUN(cuMemFree(address)); }
int cudaIpcOpenEventHandle(CUevent* event) { return RUN(cuEventCreate(event, 0)); }

}  // extern "C"
