// The driver's checkpoint calls, for a process that makes them on itself.
//
// On hardware, a CUDA call between lock and unlock waits for ever. Here it fails, and counts as a
// fault. As on hardware, a restore that finds no room can never be repeated.
#include <unistd.h>

#include "machine.h"

using namespace fake;

namespace {

bool lost = false;

CUresult change_state(const char* name, int pid, CUprocessState from, CUprocessState to) {
  Locked locked;
  if (pid != getpid()) return CUDA_ERROR_INVALID_VALUE;
  if (!machine().started) return CUDA_ERROR_NOT_INITIALIZED;
  if (machine().process_state != from) return CUDA_ERROR_ILLEGAL_STATE;
  FAKE_TRY(count_call(name));
  machine().process_state = to;
  return CUDA_SUCCESS;
}

size_t held(const Device& device) {
  return machine().process_state == CU_PROCESS_STATE_CHECKPOINTED ? 0 : device.used;
}

}  // namespace

CUresult cuCheckpointProcessLock(int pid, CUcheckpointLockArgs*) {
  return change_state(__func__, pid, CU_PROCESS_STATE_RUNNING, CU_PROCESS_STATE_LOCKED);
}

CUresult cuCheckpointProcessCheckpoint(int pid, CUcheckpointCheckpointArgs*) {
  Locked locked;
  if (shares_memory()) return CUDA_ERROR_NOT_SUPPORTED;  // as with drivers before 610
  return change_state(__func__, pid, CU_PROCESS_STATE_LOCKED, CU_PROCESS_STATE_CHECKPOINTED);
}

CUresult cuCheckpointProcessRestore(int pid, CUcheckpointRestoreArgs*) {
  Locked locked;
  if (lost) return CUDA_ERROR_OPERATING_SYSTEM;
  for (const Device& device : machine().devices) {
    lost = lost || (device.used && device.used + device.neighbour > device.capacity);
  }
  if (lost) return CUDA_ERROR_OUT_OF_MEMORY;
  return change_state(__func__, pid, CU_PROCESS_STATE_CHECKPOINTED, CU_PROCESS_STATE_LOCKED);
}

CUresult cuCheckpointProcessUnlock(int pid, CUcheckpointUnlockArgs*) {
  return change_state(__func__, pid, CU_PROCESS_STATE_LOCKED, CU_PROCESS_STATE_RUNNING);
}

// What NVML would say of a device. This also works while the process is locked, when the product
// asks NVML through a child process.
extern "C" void fake_cuda_memory(int number, size_t* own, size_t* neighbour, size_t* capacity) {
  Locked locked;
  const Device& device = machine().devices[number];
  *own = held(device);
  *neighbour = device.neighbour;
  *capacity = device.capacity;
}
