// Physical memory between processes, in the fake driver.
//
// The first export moves the pages into a memory file. Each descriptor that is handed out carries a
// shared lock, which the kernel keeps until it is closed and unmapped everywhere. So the process
// that made the memory can count it for exactly as long as any process has it.
#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "machine.h"

using namespace fake;

namespace {

constexpr int kReadWrite = PROT_READ | PROT_WRITE;

// The file is longer than the memory by the device's number.
CUresult move_to_file(Physical& memory) {
  const int file = memfd_create("fake-cuda-memory", MFD_CLOEXEC);
  if (file < 0) return CUDA_ERROR_OPERATING_SYSTEM;
  const auto size = static_cast<ssize_t>(memory.size);
  if (write(file, memory.pages, memory.size) != size || ftruncate(file, size + memory.device) ||
      mmap(memory.pages, memory.size, kReadWrite, MAP_SHARED | MAP_FIXED, file, 0) == MAP_FAILED) {
    close(file);
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
  madvise(memory.pages, memory.size, MADV_DONTFORK);
  memory.file = file;
  for (const auto& [address, mapping] : machine().mappings) {
    if (mapping.memory.get() == &memory) FAKE_TRY(show_pages(address, mapping));
  }
  return CUDA_SUCCESS;
}

}  // namespace

bool fake::shares_memory() {
  return std::any_of(machine().handles.begin(), machine().handles.end(), [](const auto& entry) {
    return entry.second->imported || entry.second->file >= 0;
  });
}

size_t Device::in_use() {
  for (auto entry = lingering.begin(); entry != lingering.end();) {
    if (flock(entry->first, LOCK_EX | LOCK_NB) != 0) {
      ++entry;
      continue;
    }
    close(entry->first);
    used -= entry->second;
    entry = lingering.erase(entry);
  }
  return used;
}

CUresult cuMemExportToShareableHandle(void* descriptor, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long flags) {
  Locked locked;
  const auto found = machine().handles.find(handle);
  if (found == machine().handles.end() || !found->second->exportable || flags ||
      type != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  Physical& memory = *found->second;
  if (memory.file < 0) FAKE_TRY(move_to_file(memory));
  // Opened anew, because a duplicate would share its lock with the original.
  const int file = open(("/proc/self/fd/" + std::to_string(memory.file)).c_str(), O_RDWR);
  if (file < 0) return CUDA_ERROR_OPERATING_SYSTEM;
  flock(file, LOCK_SH);
  *static_cast<int*>(descriptor) = file;
  return CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* descriptor,
                                        CUmemAllocationHandleType type) {
  Locked locked;
  const int file = static_cast<int>(reinterpret_cast<intptr_t>(descriptor));
  struct stat status;
  if (type != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR || fstat(file, &status) != 0 ||
      fcntl(file, F_GET_SEALS) < 0) {  // only memory files have seals
    return CUDA_ERROR_INVALID_VALUE;
  }
  const size_t device = static_cast<size_t>(status.st_size) % kGranularity;
  const size_t size = static_cast<size_t>(status.st_size) - device;
  void* pages = mmap(nullptr, size, kReadWrite, MAP_SHARED, file, 0);
  if (pages == MAP_FAILED) return CUDA_ERROR_INVALID_VALUE;
  *handle = machine().next_id++;
  machine().handles[*handle] =
      std::make_shared<Physical>(static_cast<int>(device), size, static_cast<char*>(pages), true);
  return CUDA_SUCCESS;
}
