// The core's own work queues on a device, numbered from 0. Use them through LockedStreams.
#pragma once

#include <mutex>

#include "support/pages.h"

namespace tmsi {

constexpr size_t kStreams = 8;

struct Streams {
  virtual ~Streams() = default;

  // Take it after any tag's mutex, and hold only one at a time.
  std::mutex mutex;

  // Makes the streams and loads the kernels, unless that is done. Call it before anything below.
  virtual void warm() = 0;
  virtual bool has_kernels() const = 0;
  // Each stream has a chunk of host memory, which the kernels can read and write.
  virtual char* buffer(size_t stream) = 0;

  // These only queue their work.
  virtual void copy_out(size_t stream, char* to, Address from, size_t size) = 0;
  virtual void copy_in(size_t stream, Address to, const char* from, size_t size) = 0;
  virtual void copy_by_kernel(size_t stream, Address to, Address from, size_t size) = 0;  // in rows
  virtual void fill(size_t stream, Address to, unsigned char value, size_t size) = 0;
  virtual void survey(size_t stream, size_t count) = 0;  // the table is in the stream's buffer
  virtual void pack(size_t stream, const codec::Batch& batch, size_t count) = 0;
  virtual void unpack(size_t stream, const codec::Batch& batch, size_t count) = 0;

  virtual void wait(size_t stream) = 0;
  virtual bool idle(size_t stream) = 0;
};

}  // namespace tmsi
