// An LD_AUDIT library that sends the loader to the fake whenever a CUDA library is asked for.
//
// torch finds its CUDA libraries through DT_RPATH and absolute paths, which LD_LIBRARY_PATH cannot
// override, and LD_PRELOAD has to stay free for the hook under test. No libc is linked, because an
// auditor gets a copy of its own, and that uses up static TLS.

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

EXPORT unsigned la_version(unsigned version) { return version; }

EXPORT const char* la_objsearch(const char* path, void* cookie, unsigned flag) {
  (void)cookie, (void)flag;
  const char* name = path;
  for (const char* at = path; *at; ++at) {
    if (*at == '/') name = at + 1;
  }
  // A real NVML would describe the machine's real GPUs.
  if (same(name, "libnvidia-ml.so.1")) return FOLDER "/absent/libnvidia-ml.so.1";
  for (unsigned i = 0; i < sizeof kFaked / sizeof *kFaked; ++i) {
    if (same(name, kFaked[i].name)) return kFaked[i].path;
  }
  return path;
}
