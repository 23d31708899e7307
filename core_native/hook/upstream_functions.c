/* The C functions of torch_memory_saver's hook, which programs look up by name.
 *
 * Each calls the function of the same name in tms_integrations/compat/_c_functions.py, because a
 * pause has to deal with torch's cache too. So they work only in a Python process.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>

#include "tmsi.h"

/* The hook does not link Python, so each function of its C API is looked up by name. */
#define PYTHON(result, name, ...) (__extension__(result (*)(__VA_ARGS__)) dlsym(RTLD_DEFAULT, name))

/* `format` is Py_BuildValue's. Returns the function's result, which is an int, or -1. */
static long call(const char* name, const char* format, ...) {
  int (*is_running)(void) = PYTHON(int, "Py_IsInitialized", void);
  if (!is_running || !is_running()) {
    fprintf(stderr, "tms-integrations: %s works only in a Python process\n", name);
    return -1;
  }
  const int state = PYTHON(int, "PyGILState_Ensure", void)();
  va_list values;
  va_start(values, format);
  void* given = PYTHON(void*, "Py_VaBuildValue", const char*, va_list)(format, values);
  void* arguments = PYTHON(void*, "Py_BuildValue", const char*, ...)("(sN)", name, given);
  va_end(values);
  void* (*import)(const char*) = PYTHON(void*, "PyImport_ImportModule", const char*);
  void* (*get)(void*, const char*) = PYTHON(void*, "PyObject_GetAttrString", void*, const char*);
  void* (*invoke)(void*, void*) = PYTHON(void*, "PyObject_CallObject", void*, void*);
  void* module = arguments ? import("tms_integrations.compat._c_functions") : NULL;
  void* function = module ? get(module, "call_from_c") : NULL;
  void* result = function ? invoke(function, arguments) : NULL;
  const long answer = result ? PYTHON(long, "PyLong_AsLong", void*)(result) : -1;
  if (!result) PYTHON(void, "PyErr_WriteUnraisable", void*)(function);
  void* objects[] = {result, function, module, arguments};
  for (size_t i = 0; i < sizeof objects / sizeof *objects; ++i) {
    PYTHON(void, "Py_DecRef", void*)(objects[i]);
  }
  PYTHON(void, "PyGILState_Release", int)(state);
  return answer;
}

static void* as_pointer(long answer) { return answer == -1 ? NULL : (void*)answer; }

#define SWITCH(name)                                                         \
  TMSI_API void tms_set_##name(bool value) { call(__func__, "(i)", value); } \
  TMSI_API bool tms_get_##name(void) { return call(__func__, "()") == 1; }
#define TEXT(name)                                                                  \
  TMSI_API void tms_set_##name(const char* value) { call(__func__, "(y)", value); } \
  TMSI_API const char* tms_get_##name(void) { return as_pointer(call(__func__, "()")); }

SWITCH(interesting_region)
SWITCH(enable_cpu_backup)
SWITCH(enable_disk_backup)
SWITCH(retain_cpu_backup)
TEXT(current_tag)
TEXT(cpu_backup_backend)

TMSI_API void tms_set_disk_backup_dir(const char* path) { call(__func__, "(y)", path); }
TMSI_API void set_memory_margin_bytes(uint64_t bytes) { call(__func__, "(K)", bytes); }
TMSI_API int tms_pause(const char* tag) { return (int)call(__func__, "(y)", tag); }
TMSI_API int tms_resume(const char* tag) { return (int)call(__func__, "(y)", tag); }
TMSI_API void* tms_get_cpu_backup_pointer(const void* address, uint64_t size) {
  return as_pointer(call(__func__, "(KK)", (uintptr_t)address, size));
}
