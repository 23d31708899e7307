/* The C interface of the native core. It is private to the Python package that bundles it.
 *
 * Every function may be called from any thread, and none calls back into its caller. A call that
 * fails loses no contents, and leaves its reason in tmsi_last_error().
 * docs/architecture.md has a glossary.
 */
#ifndef TMSI_H
#define TMSI_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define TMSI_API __attribute__((visibility("default")))

#define TMSI_MAX_TAGS 1024
#define TMSI_MAX_TAG_BYTES 255
#define TMSI_MAX_DEVICES 64
#define TMSI_MAX_EXPORTS 64 /* no window has more slabs */
#define TMSI_CHUNK_BYTES (2u << 20)
#define TMSI_STAGING_BYTES (256u << 20)
#define TMSI_CPU (-1)
#define TMSI_NO_ZONE (-1) /* ordinary memory, which belongs to no tag */

typedef enum {
  TMSI_OK = 0,
  TMSI_INVALID = 1,
  TMSI_OUT_OF_MEMORY = 2,
  TMSI_BACKUP_FAILED = 3,
  TMSI_DRIVER = 4,
  TMSI_FORKED = 5,
  TMSI_NOT_OURS = 6,
  TMSI_NO_BACKUP = 7,
  TMSI_INTERNAL = 8,
  TMSI_NOT_SHAREABLE = 9,
  TMSI_HELD = 10,
} tmsi_status;

/* Where contents are stored during a pause. */
typedef enum {
  TMSI_KIND_AS_ALLOCATED = -1, /* only in a tmsi_request: the kind of each segment's zone */
  TMSI_KIND_NONE = 0,
  TMSI_KIND_HOST = 1,
  TMSI_KIND_DISK = 2,
  TMSI_KIND_GRAPH = 3, /* only in a zone: NONE until tmsi_keep_graphs(), then HOST */
} tmsi_backup_kind;

/* A zone is a tag and a backup kind in one number. */
#define TMSI_ZONES_PER_TAG 4
#define TMSI_ZONE(tag, kind) ((tag) * TMSI_ZONES_PER_TAG + (kind))

typedef struct {
  int32_t tag;
  int32_t kind; /* a tmsi_backup_kind */
} tmsi_request;

typedef struct {
  uint64_t address;
  uint64_t size;
} tmsi_range;

typedef struct {
  const char* folder;     /* for disk backups */
  uint64_t host_limit;    /* for all tags together; UINT64_MAX for none */
  int32_t skip_unchanged; /* do not copy chunks that the backup has already */
  int32_t pack;           /* pack chunks, and store none that is all zeros */
  int32_t pin;            /* pin host backups */
  int32_t retain;         /* hold on to backups after a resume */
  int32_t poison;         /* at a resume, fill what has no backup with NaN */
  int32_t background;     /* the GPU is computing meanwhile: disturb it as little as possible */
} tmsi_options;

/* A transfer's progress, in bytes. Another thread may read it during the call. May be null. */
typedef struct {
  uint64_t done;
  uint64_t total;
} tmsi_meter;

typedef struct {
  uint64_t size_bytes;
  uint64_t device_bytes;
  uint64_t host_bytes;
  uint64_t disk_bytes;
  uint64_t last_move_bytes; /* copied by the last pause or resume */
  uint64_t cpu_bytes;       /* the part of device_bytes that the CPU backend holds */
  int32_t paused;
  int32_t undefined; /* the last pause dropped some contents */
} tmsi_stats;

typedef struct {
  uint64_t address;
  uint64_t size;
  int32_t tag;
  int32_t device;
  int32_t paused;
} tmsi_segment;

/* The last error, and log messages. The strings belong to the calling thread and last until its
 * next such call. */
TMSI_API const char* tmsi_last_error(void);
TMSI_API const char* tmsi_next_note(int32_t* is_warning); /* null when there is none */

/* Fails in a child that was forked after the first tag was made, as do all calls that use tags. */
TMSI_API tmsi_status tmsi_require_owner(void);

/* Tags. Ids count up from 0, and a name always gives the same id. */
TMSI_API tmsi_status tmsi_tag(const char* name, int32_t* tag);
TMSI_API const char* tmsi_tag_name(int32_t tag); /* null past the last tag */
TMSI_API tmsi_status tmsi_tag_stats(int32_t tag, tmsi_stats* stats);
/* A byte for each possible tag, which is 1 from the start of a pause to the end of the resume. */
TMSI_API const void* tmsi_paused_flags(void);
TMSI_API tmsi_status tmsi_keep_graphs(int32_t tag);

/* Memory. tmsi_free waits for the device, as cudaFree does. */
TMSI_API tmsi_status tmsi_alloc(int32_t zone, int32_t device, size_t size, void** address);
TMSI_API tmsi_status tmsi_free(void* address);
/* Frees parts of a segment that its caller will never use again. What is left of it is listed as
 * several segments, and tmsi_free of its first address frees them all. */
TMSI_API tmsi_status tmsi_shrink(uint64_t segment, const tmsi_range* unused, size_t count);
/* Moves contents to smaller physical memory at the same addresses, until the device has
 * `wanted_free` bytes free. No other thread may use the device meanwhile. */
TMSI_API tmsi_status tmsi_compact(int32_t device, uint64_t wanted_free);
TMSI_API void tmsi_set_margin(uint64_t bytes); /* of each GPU, which tmsi_alloc leaves free */
TMSI_API tmsi_status tmsi_segments(tmsi_segment* segments, size_t capacity, size_t* count);
TMSI_API tmsi_status tmsi_segment_at(uint64_t address, tmsi_segment* segment);
TMSI_API int32_t tmsi_owns(uint64_t address); /* never waits for a transfer */

/* Transfers. Each succeeds for all its tags or for none. Chunks that lie wholly inside `discard`
 * get no backup. tmsi_prepare takes the host memory and disk space that a pause would need. */
TMSI_API tmsi_status tmsi_pause(const tmsi_request* requests, size_t count,
                                const tmsi_range* discard, size_t discard_count,
                                const tmsi_options* options, tmsi_meter* meter);
TMSI_API tmsi_status tmsi_resume(const int32_t* tags, size_t count, const tmsi_options* options,
                                 tmsi_meter* meter);
TMSI_API tmsi_status tmsi_prepare(const tmsi_request* requests, size_t count,
                                  const tmsi_range* discard, size_t discard_count,
                                  const tmsi_options* options);

/* The backup from the last pause. `view` is null unless the backup is in host memory and was made
 * without `pack`. It stays valid until its lease is ended. */
TMSI_API tmsi_status tmsi_backup_read(uint64_t address, size_t size, void* destination);
TMSI_API tmsi_status tmsi_backup_view(uint64_t address, size_t size, void** view, void** lease);
TMSI_API void tmsi_backup_end_lease(void* lease);
/* Copies chunks of a paused tag, which are given by their addresses, one after another to other
 * memory of their GPU. `staging` is TMSI_STAGING_BYTES of that GPU's memory. */
TMSI_API tmsi_status tmsi_backup_upload(int32_t tag, const uint64_t* chunks, size_t count,
                                        uint64_t destination, uint64_t staging);

/* Whether the slabs that are made from now on can be exported. At first they can. */
TMSI_API void tmsi_set_exports(int32_t wanted);

/* Sharing, in the owner. A window is the run of whole slabs under a range. From tmsi_hold until
 * tmsi_let_go its slabs are not paused, moved or freed. tmsi_export makes a descriptor for each
 * slab of as many whole windows as fit in TMSI_MAX_EXPORTS, and the caller closes them. */
TMSI_API tmsi_status tmsi_hold(const tmsi_range* ranges, size_t count, tmsi_range* windows);
TMSI_API tmsi_status tmsi_let_go(const tmsi_range* windows, size_t count);
TMSI_API tmsi_status tmsi_export(const tmsi_range* windows, size_t count, int32_t* descriptors,
                                 uint64_t* sizes, size_t* exported);

/* Sharing, in a holder. tmsi_import maps one window, after which its descriptors can be closed. No
 * work may be using the window at tmsi_unimport. */
TMSI_API tmsi_status tmsi_import(int32_t device, const int32_t* descriptors, const uint64_t* sizes,
                                 size_t count, int32_t writable, uint64_t* address);
TMSI_API tmsi_status tmsi_unimport(uint64_t address);
TMSI_API int32_t tmsi_is_imported(uint64_t address);

/* Kernels. tmsi_warm loads them, so that no pause has to. Call it outside graph capture. */
TMSI_API tmsi_status tmsi_set_nvrtc(const char* library);
TMSI_API tmsi_status tmsi_warm(int32_t device);

/* torch. The callbacks have the signatures that CUDAPluggableAllocator takes. Those of
 * TMSI_NO_ZONE give plain cudaMalloc memory, even if torch is set to use expandable segments. */
TMSI_API void* tmsi_torch_alloc_callback(int32_t zone);
TMSI_API void* tmsi_torch_free_callback(int32_t zone);
TMSI_API tmsi_status tmsi_hook_cpu_allocator(void);
/* Makes the libraries that are loaded call `replacement` in place of a function. */
TMSI_API tmsi_status tmsi_redirect(const char* symbol, void* replacement);
TMSI_API int32_t tmsi_route_cpu(int32_t zone); /* this thread; -1 for none; returns the old zone */

/* Archives: unnamed files that are written once and read by this process or its forks. They use no
 * tag, and no CUDA until they are read to a GPU. A piece that is read to address 0 is skipped. */
typedef struct tmsi_archive tmsi_archive;
TMSI_API tmsi_status tmsi_archive_open(const char* folder, tmsi_archive** archive);
TMSI_API tmsi_status tmsi_archive_write(tmsi_archive* archive, const tmsi_range* pieces,
                                        size_t count, tmsi_meter* meter);
TMSI_API tmsi_status tmsi_archive_read(tmsi_archive* archive, const uint64_t* addresses,
                                       size_t count, int32_t device, tmsi_meter* meter);
TMSI_API void tmsi_archive_close(tmsi_archive* archive);

/* Questions about the machine. None makes a CUDA context. */
TMSI_API tmsi_status tmsi_probe_driver(int32_t* version, int32_t* device_count);
TMSI_API tmsi_status tmsi_probe_device(int32_t device, char* name, size_t capacity,
                                       int32_t* has_virtual_memory);
TMSI_API tmsi_status tmsi_probe_nvrtc(int32_t* major, int32_t* minor);
/* One of the limits on host memory. `place` is empty past the last. */
TMSI_API tmsi_status tmsi_probe_host_limit(size_t index, char* place, size_t capacity,
                                           uint64_t* left);
/* Fails unless the processes of this machine can see each other's bookings. */
TMSI_API tmsi_status tmsi_probe_bookings(uint64_t* booked_bytes);
TMSI_API tmsi_status tmsi_probe_folder(const char* folder, int32_t* direct_io, int32_t* in_memory,
                                       uint64_t* free_bytes);

#ifdef __cplusplus
}
#endif

#endif
