// Stands in for NVRTC: the fake driver ignores the code, and the sanitizers would judge NVIDIA's.
#include <stddef.h>

int nvrtcCreateProgram(void) { return 0; }
int nvrtcCompileProgram(void) { return 0; }
int nvrtcDestroyProgram(void) { return 0; }
int nvrtcGetCUBIN(void) { return 0; }

int nvrtcGetCUBINSize(void* program, size_t* size) {
  (void)program;
  *size = 1;
  return 0;
}
