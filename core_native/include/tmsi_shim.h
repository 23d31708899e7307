/* The C interface of the shim around torch's CUDA allocator. It is private, as tmsi.h is. */
#ifndef TMSI_SHIM_H
#define TMSI_SHIM_H

#include "tmsi.h"

#ifdef __cplusplus
extern "C" {
#endif

/* A thread is watched while it has pools of ours, and every thread is in whole-process mode. */
typedef enum {
  TMSI_SHIM_POOLS_OUTDATED = 0, /* a watched thread has to call tmsi_shim_up_to_date */
  TMSI_SHIM_STATE_BEGINS = 1,   /* a watched thread's next allocation is torch's own state */
  TMSI_SHIM_STATE_ENDS = 2,
  TMSI_SHIM_OUT_OF_MEMORY = 3, /* `subject` is the allocation, for tmsi_shim_retry */
  TMSI_SHIM_GIVING_UP = 4,     /* `subject` is the c10::Error that is about to be thrown */
} tmsi_shim_event;

/* It is called on the allocating thread. */
typedef void (*tmsi_shim_listener)(int32_t event, uint64_t size, void* subject);
typedef tmsi_status (*tmsi_shim_redirect)(const char* symbol, void* replacement);

/* `redirect` is tmsi_redirect. Returns 0 if this torch cannot be wrapped. */
TMSI_API int32_t tmsi_shim_install(tmsi_shim_redirect redirect);
TMSI_API void tmsi_shim_listen(tmsi_shim_listener listener, int32_t all_threads); /* or null */
TMSI_API uint64_t tmsi_shim_calls(void); /* this thread's allocations so far */

/* Only during TMSI_SHIM_OUT_OF_MEMORY. Returns 1 if it succeeded: then do not call it again. */
TMSI_API int32_t tmsi_shim_retry(void* allocation);

/* Marks every thread's pools as outdated, and waits until no other watched thread is allocating.
 * Returns 0 if one still is after 5 seconds. */
TMSI_API int32_t tmsi_shim_hold(void);
TMSI_API void tmsi_shim_up_to_date(int32_t has_pools); /* about this thread */

#ifdef __cplusplus
}
#endif

#endif
