// A private file without a name, so that even a killed process leaves nothing behind.
#pragma once

#include <atomic>
#include <string>

#include "support/cleanup.h"
#include "support/sizes.h"

namespace tmsi {

// Buffers are page-aligned. Offsets and sizes are whole rows, and a read or write is a chunk at
// most. Any number of threads may read and write at once. Failures throw TMSI_BACKUP_FAILED.
class DiskFile : NonCopyable {
 public:
  explicit DiskFile(const std::string& folder);
  ~DiskFile();

  const std::string& folder() const { return folder_; }
  bool direct() const { return direct_; }
  bool in_memory() const;
  uint64_t free_bytes() const;

  // Throws unless `bytes` more would fit. Returns the host memory that they need, which is none
  // except on tmpfs, where it warns.
  [[nodiscard]] uint64_t require_room(uint64_t bytes) const;
  void reserve(uint64_t offset, uint64_t size);
  void give_back(uint64_t offset, uint64_t size) noexcept;

  // `write` returns the checksum that `read` wants.
  codec::Hash write(uint64_t offset, const char* data, size_t size);
  void read(uint64_t offset, char* data, size_t size, const codec::Hash& checksum);

  // Without direct I/O: writes the file out, so that errors show now, and empties the page cache.
  void flush();

 private:
  template <typename Call>
  void repeat(const char* verb, size_t size, const Call& call);
  [[noreturn]] void fail(const char* verb, const std::string& reason) const;

  const std::string folder_;
  int descriptor_ = -1;
  std::atomic<bool> direct_{false};
};

}  // namespace tmsi
