#include "store/disk_file.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>

#include "codec/reference.h"
#include "support/error.h"

namespace tmsi {
namespace {

int open_unnamed(const std::string& folder) {
  const int descriptor = open(folder.c_str(), O_TMPFILE | O_EXCL | O_RDWR | O_CLOEXEC, 0600);
  if (descriptor >= 0 || (errno != EOPNOTSUPP && errno != EISDIR)) return descriptor;
  // Without O_TMPFILE, as on NFS, the file has a name only while it is empty.
  std::string path = folder + "/.tms-backup-XXXXXX";
  const int named = mkostemp(path.data(), O_CLOEXEC);
  if (named >= 0) unlink(path.c_str());
  return named;
}

}  // namespace

DiskFile::DiskFile(const std::string& folder) : folder_(folder), descriptor_(open_unnamed(folder)) {
  if (descriptor_ < 0) fail("make", describe_errno(errno));
  direct_ = fcntl(descriptor_, F_SETFL, O_DIRECT) == 0;
}

DiskFile::~DiskFile() { close(descriptor_); }

void DiskFile::fail(const char* verb, const std::string& reason) const {
  throw Error(TMSI_BACKUP_FAILED,
              std::string("cannot ") + verb + " the backup file in '" + folder_ + "': " + reason +
                  ". TMS_DISK_BACKUP_DIR has to name a writable folder with room");
}

bool DiskFile::in_memory() const {
  struct statfs system;
  return fstatfs(descriptor_, &system) == 0 &&
         (system.f_type == TMPFS_MAGIC || system.f_type == RAMFS_MAGIC);
}

uint64_t DiskFile::free_bytes() const {
  struct statfs system;
  if (fstatfs(descriptor_, &system) != 0 || system.f_blocks == 0) return UINT64_MAX;  // not known
  return system.f_bavail * static_cast<uint64_t>(system.f_frsize);
}

uint64_t DiskFile::require_room(uint64_t bytes) const {
  const uint64_t free = free_bytes();
  if (bytes > free) {
    fail("grow", "it needs " + describe_bytes(bytes) + " more, and the disk has only " +
                     describe_bytes(free) + " free");
  }
  if (!in_memory()) return 0;
  warn("the backup folder '" + folder_ +
       "' is on tmpfs, so disk backups take host memory. Set TMS_DISK_BACKUP_DIR to a real disk");
  return bytes;
}

void DiskFile::reserve(uint64_t offset, uint64_t size) {
  while (fallocate(descriptor_, 0, static_cast<off_t>(offset), static_cast<off_t>(size)) != 0) {
    // If space cannot be reserved, a full disk fails the write, which is still before any
    // unmapping.
    if (errno == EOPNOTSUPP || errno == ENOSYS) return;
    if (errno != EINTR) fail("grow", describe_errno(errno));
  }
}

void DiskFile::give_back(uint64_t offset, uint64_t size) noexcept {
  fallocate(descriptor_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(offset),
            static_cast<off_t>(size));
}

// Repeats call(bytes done so far), a pread or pwrite, until all is done.
template <typename Call>
void DiskFile::repeat(const char* verb, size_t size, const Call& call) {
  for (size_t done = 0; done < size;) {
    const bool was_direct = direct_;
    const ssize_t count = call(done);
    if (count > 0) {
      done += static_cast<size_t>(count);
    } else if (count == 0) {
      fail(verb, "it is damaged: it ends too soon");
    } else if (was_direct && (errno == EINVAL || errno == EFAULT)) {
      // Some file systems accept O_DIRECT and then refuse each read and write.
      fcntl(descriptor_, F_SETFL, 0);
      direct_ = false;
    } else if (errno != EINTR) {
      fail(verb, describe_errno(errno));
    }
  }
}

codec::Hash DiskFile::write(uint64_t offset, const char* data, size_t size) {
  repeat("write", size, [&](size_t done) {
    return pwrite(descriptor_, data + done, size - done, static_cast<off_t>(offset + done));
  });
  return codec::hash(codec::process_key(), data, size);
}

void DiskFile::read(uint64_t offset, char* data, size_t size, const codec::Hash& checksum) {
  repeat("read", size, [&](size_t done) {
    return pread(descriptor_, data + done, size - done, static_cast<off_t>(offset + done));
  });
  if (codec::hash(codec::process_key(), data, size) == checksum) return;
  throw Error(TMSI_BACKUP_FAILED,
              "the backup file in '" + folder_ + "' is damaged: the checksum of the " +
                  describe_bytes(size) + " at offset " + std::to_string(offset) +
                  " is wrong. If a retry fails too, drop these tensors and load them "
                  "from their source");
}

void DiskFile::flush() {
  if (direct_) return;
  if (fdatasync(descriptor_) != 0) fail("write", describe_errno(errno));
  posix_fadvise(descriptor_, 0, 0, POSIX_FADV_DONTNEED);
}

}  // namespace tmsi
