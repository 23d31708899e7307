// An LD_AUDIT library that sends the loader to the fake whenever a CUDA library is asked for.
//
// torch finds its CUDA libraries through DT_RPATH and absolute paths, which LD_LIBRARY_PATH cannot
// override, and LD_PRELOAD has to stay free for the hook under test. No libc is linked, because an
// auditor gets a copy of its own, and that uses up static TLS.

#define _GNU_SOURCE
#include <link.h>

#define EXPORT __attribute__((visibility("default")))

// The build defines FOLDER as the fake's directory, and FAKED as one ENTRY(name) per library.
#include "faked.h"
#define ENTRY(name) {name, FOLDER "/" name},
static const struct {
  const char* name;
  const char* path;
} kFaked[] = {FAKED};

static int same(const char* a, const char* b) {
  while (*a && *a == *b) ++a, ++b;
  return *a == *b;
}

static const char* file_name(const char* path) {
  const char* name = path;
  for (const char* at = path; *at; ++at) {
    if (*at == '/') name = at + 1;
  }
  return name;
}

EXPORT unsigned la_version(unsigned version) { return version; }

EXPORT char* la_objsearch(const char* path, uintptr_t* cookie, unsigned flag) {
  (void)cookie, (void)flag;
  const char* name = file_name(path);
  // A real NVML would describe the machine's real GPUs.
  if (same(name, "libnvidia-ml.so.1")) return FOLDER "/absent/libnvidia-ml.so.1";
  for (unsigned i = 0; i < sizeof kFaked / sizeof *kFaked; ++i) {
    if (same(name, kFaked[i].name)) return (char*)kFaked[i].path;
  }
  return (char*)path;
}

// The fake ignores the code of the core's kernels, and compiling it takes a second in every
// process. So the core, and no other library, gets NVRTC functions that compile nothing.

static int succeed(void) { return 0; }

static int one_byte(void* program, size_t* size) {
  (void)program;
  *size = 1;
  return 0;
}

EXPORT unsigned la_objopen(struct link_map* library, Lmid_t space, uintptr_t* cookie) {
  (void)space, (void)cookie;
  return same(file_name(library->l_name), "libtmsi_core.so") ? LA_FLG_BINDFROM : 0;
}

EXPORT uintptr_t la_symbind64(Elf64_Sym* symbol, unsigned index, uintptr_t* from, uintptr_t* to,
                              unsigned* flags, const char* name) {
  (void)index, (void)from, (void)to, (void)flags;
  if (same(name, "nvrtcCompileProgram") || same(name, "nvrtcGetCUBIN")) return (uintptr_t)succeed;
  if (same(name, "nvrtcGetCUBINSize")) return (uintptr_t)one_byte;
  return symbol->st_value;
}
