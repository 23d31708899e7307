// A private file without a name, so that no end of the process, however sudden, leaves it behind.
#pragma once

#include <atomic>
#include <string>

#include "codec/format.h"
#include "support/sizes.h"

namespace tmsi {

// Buffers are page-aligned; offsets and sizes are whole rows, a chunk at most for one transfer.
// Any number of threads may transfer at once. Failures throw TMSI_BACKUP.
class DiskFile {
 public:
  explicit DiskFile(const std::string& folder);
  ~DiskFile();
  DiskFile(const DiskFile&) = delete;
  DiskFile& operator=(const DiskFile&) = delete;

  const std::string& folder() const { return folder_; }
  bool direct() const { return direct_; }
  bool in_memory() const;
  uint64_t free_bytes() const;

  // Throws unless `bytes` more would fit. On a file system in memory, warns, and checks that too.
  void require_room(uint64_t bytes) const;
  void reserve(uint64_t offset, uint64_t size);
  void give_back(uint64_t offset, uint64_t size) noexcept;

  // `write` returns the checksum that `read` wants.
  codec::Hash write(uint64_t offset, const char* data, size_t size);
  void read(uint64_t offset, char* data, size_t size, const codec::Hash& checksum);

  // After buffered transfers: brings late write errors to light, and empties the page cache.
  void settle();

 private:
  template <typename Call>
  void transfer(const char* verb, size_t size, const Call& call);
  [[noreturn]] void fail(const char* verb, const std::string& reason) const;

  const std::string folder_;
  int descriptor_ = -1;
  std::atomic<bool> direct_{false};
};

}  // namespace tmsi
