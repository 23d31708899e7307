/* The library for LD_PRELOAD: hands cudaMalloc and cudaFree on to the core.
 *
 * It gets into every child process, CUDA or not, so it links only libc, runs nothing at start-up,
 * and opens the core at the first allocation that is meant for it.
 */
#define _GNU_SOURCE
#include <ctype.h>
#include <dlfcn.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "tmsi.h"

/* Values of cudaError_t. */
enum { SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, UNKNOWN = 999 };

enum { UNSET = -1 };
static __thread int32_t thread_managed = UNSET; /* UNSET: as TMS_INIT_ENABLE says */
static __thread int32_t thread_zone = UNSET;    /* UNSET: the tag "default" */

static struct {
  __typeof__(tmsi_tag)* tag;
  __typeof__(tmsi_alloc)* alloc;
  __typeof__(tmsi_last_error)* last_error;
  __typeof__(tmsi_free)* free; /* set last */
} core;

/* Accepts the same words as settings.py, which is where an invalid value is reported. */
static int is_on(const char* variable) {
  static const char* const words[] = {"1", "true", "t", "yes", "y", "on"};
  const char* value = getenv(variable);
  if (!value) return 0;
  while (isspace((unsigned char)*value)) ++value;
  size_t length = strlen(value);
  while (length > 0 && isspace((unsigned char)value[length - 1])) --length;
  for (size_t i = 0; i < sizeof words / sizeof *words; ++i) {
    if (strlen(words[i]) == length && strncasecmp(value, words[i], length) == 0) return 1;
  }
  return 0;
}

/* The runtime may have been loaded with RTLD_LOCAL, where RTLD_NEXT does not look. */
static void* runtime_function(const char* name) {
  static const char* const libraries[] = {"libcudart.so.13", "libcudart.so.12"};
  void* function = dlsym(RTLD_NEXT, name);
  for (size_t i = 0; !function && i < sizeof libraries / sizeof *libraries; ++i) {
    void* library = dlopen(libraries[i], RTLD_LAZY | RTLD_NOLOAD);
    if (library) function = dlsym(library, name);
  }
  return function;
}

/* dlsym waits for the loader's lock, so each function is looked up once. */
#define RUNTIME(name, ...)                                    \
  __extension__({                                             \
    static void* cached;                                      \
    void* found = __atomic_load_n(&cached, __ATOMIC_RELAXED); \
    if (!found) found = runtime_function(name);               \
    __atomic_store_n(&cached, found, __ATOMIC_RELAXED);       \
    (int (*)(__VA_ARGS__)) found;                             \
  })

/* The core lies beside this file, or in _lib/ of a folder above it. */
static void* open_core(void) {
  Dl_info self;
  char folder[PATH_MAX];
  if (!dladdr(&core, &self) || !realpath(self.dli_fname, folder)) return NULL;
  const char* place = "";
  for (char* slash; (slash = strrchr(folder, '/')); place = "/_lib") {
    *slash = '\0';
    char path[PATH_MAX + 32];
    snprintf(path, sizeof path, "%s%s/libtmsi_core.so", folder, place);
    void* library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (library) return library;
  }
  return NULL;
}

static void load_core(void) {
  void* library = open_core();
  if (!library) {
    fputs(
        "tms-integrations: the hook cannot find libtmsi_core.so. Preload it from where it was "
        "installed, not a copy\n",
        stderr);
    return;
  }
  core.tag = dlsym(library, "tmsi_tag");
  core.alloc = dlsym(library, "tmsi_alloc");
  core.last_error = dlsym(library, "tmsi_last_error");
  __atomic_store_n(&core.free, dlsym(library, "tmsi_free"), __ATOMIC_RELEASE);
}

static int to_cuda_error(tmsi_status status) {
  if (status == TMSI_OK) return SUCCESS;
  if (status == TMSI_OUT_OF_MEMORY) return OUT_OF_MEMORY;
  if (status == TMSI_FORKED) return NOT_INITIALIZED;
  fprintf(stderr, "tms-integrations: %s\n", core.last_error());
  return UNKNOWN;
}

static tmsi_status default_zone(int32_t* zone) {
  int32_t tag = 0;
  const tmsi_status status = core.tag("default", &tag);
  *zone = TMSI_ZONE(tag, is_on("TMS_INIT_ENABLE_DISK_BACKUP")  ? TMSI_KIND_DISK
                         : is_on("TMS_INIT_ENABLE_CPU_BACKUP") ? TMSI_KIND_HOST
                                                               : TMSI_KIND_NONE);
  return status;
}

TMSI_API int32_t tmsi_hook_managed(void) {
  return thread_managed == UNSET ? is_on("TMS_INIT_ENABLE") : thread_managed;
}

/* Each returns what this thread had before. */
TMSI_API int32_t tmsi_hook_swap_managed(int32_t managed) {
  return __atomic_exchange_n(&thread_managed, managed, __ATOMIC_RELAXED);
}

TMSI_API int32_t tmsi_hook_swap_zone(int32_t zone) {
  return __atomic_exchange_n(&thread_zone, zone, __ATOMIC_RELAXED);
}

TMSI_API int cudaMalloc(void** memory, size_t size) {
  if (!memory || size == 0 || !tmsi_hook_managed()) {
    int (*plain)(void**, size_t) = RUNTIME("cudaMalloc", void**, size_t);
    return plain ? plain(memory, size) : NOT_INITIALIZED;
  }
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, load_core);
  int (*get_device)(int*) = RUNTIME("cudaGetDevice", int*);
  int (*set_device)(int) = RUNTIME("cudaSetDevice", int);
  if (!core.free || !get_device || !set_device) return NOT_INITIALIZED;
  int device = 0;
  int error = get_device(&device);
  if (error != SUCCESS) return error;
  /* Callers count on their first cudaMalloc to make the device's context current. */
  static __thread int has_context;
  if (!has_context && (error = set_device(device)) != SUCCESS) return error;
  has_context = 1;

  int32_t zone = thread_zone;
  tmsi_status status = zone == UNSET ? default_zone(&zone) : TMSI_OK;
  if (status == TMSI_OK) status = core.alloc(zone, device, size, memory);
  return to_cuda_error(status);
}

TMSI_API int cudaFree(void* memory) {
  if (memory && __atomic_load_n(&core.free, __ATOMIC_ACQUIRE)) {
    const tmsi_status status = core.free(memory);
    if (status == TMSI_INVALID) return INVALID_VALUE;
    /* Nothing is printed, because frees also fail at exit, after the driver has shut down. */
    if (status != TMSI_NOT_OURS) return status == TMSI_OK ? SUCCESS : UNKNOWN;
  }
  int (*plain)(void*) = RUNTIME("cudaFree", void*);
  return plain ? plain(memory) : NOT_INITIALIZED;
}
