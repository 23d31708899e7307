#include "support/ledger.h"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <mutex>
#include <random>

#include "support/error.h"
#include "support/log.h"
#include "support/sizes.h"

namespace tmsi::ledger {
namespace {

constexpr const char* kFolder = "/dev/shm";
constexpr uint64_t kUnit = 4096;          // bytes of memory for each byte of a lock
constexpr off_t kPlace = off_t{1} << 32;  // each process's lock starts at a multiple of this
constexpr off_t kEnd = kPlace << 30;

std::mutex mutex;  // guards the rest, and is held across a fork
uint64_t own_bytes = 0;
int folder = -1;  // open only while this process has booked something
off_t own_start = 0;

void close_folder() {
  if (folder >= 0) close(folder);
  folder = -1;
}

// A child that kept the folder open would keep its parent's lock, even after the parent's death.
[[maybe_unused]] const int at_fork = pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); },
                                                    [] {
                                                      close_folder();
                                                      own_bytes = 0;
                                                      mutex.unlock();
                                                    });

struct flock range(short type, off_t start, off_t end) {
  struct flock lock = {};
  lock.l_type = type;
  lock.l_start = start;
  lock.l_len = end - start;
  return lock;
}

// Not a classic POSIX lock, which any thread would lift by listing the folder.
bool set_lock(short type, off_t start, off_t end) {
  struct flock lock = range(type, start, end);
  return fcntl(folder, F_OFD_SETLK, &lock) == 0;
}

off_t end_of_own(uint64_t bytes) {
  return own_start + static_cast<off_t>(round_up(bytes, kUnit) / kUnit);
}

bool open_folder() {
  if (folder >= 0) return true;
  own_start = static_cast<off_t>(std::random_device()()) % (kEnd / kPlace) * kPlace;
  folder = open(kFolder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  return folder >= 0;
}

void close_if_unused() {
  if (own_bytes == 0) close_folder();
}

std::string describe_failure(int number) {
  return std::string("cannot lock ") + kFolder + " (" + describe_errno(number) +
         "), so processes that pause together may count on the same free memory";
}

// The kernel names any one lock of another process in a range. The rest lie on either side of it.
uint64_t others_between(off_t start, off_t end) {
  struct flock found = range(F_WRLCK, start, end);
  if (start >= end || fcntl(folder, F_OFD_GETLK, &found) != 0 || found.l_type == F_UNLCK) return 0;
  const bool is_booking = found.l_start % kPlace == 0 && found.l_len > 0 && found.l_len <= kPlace;
  if (!is_booking) return 0;
  return static_cast<uint64_t>(found.l_len) * kUnit + others_between(start, found.l_start) +
         others_between(found.l_start + kPlace, end);
}

}  // namespace

void add(uint64_t bytes) {
  const std::lock_guard lock(mutex);
  if (!open_folder() || !set_lock(F_RDLCK, own_start, end_of_own(own_bytes + bytes))) {
    const int number = errno;
    close_if_unused();
    warn(describe_failure(number));
  }
  own_bytes += bytes;
}

void remove(uint64_t bytes) noexcept {
  const std::lock_guard lock(mutex);
  own_bytes -= std::min(own_bytes, bytes);
  if (folder >= 0) set_lock(F_UNLCK, end_of_own(own_bytes), own_start + kPlace);
  close_if_unused();
}

uint64_t total() {
  const std::lock_guard lock(mutex);
  const uint64_t others = open_folder() ? others_between(0, kEnd) : 0;
  close_if_unused();
  return own_bytes + others;
}

void require_working() {
  const std::lock_guard lock(mutex);
  const bool works = open_folder() && set_lock(F_RDLCK, own_start, own_start + 1);
  const int number = errno;
  close_if_unused();
  if (!works) throw Error(TMSI_BACKUP_FAILED, describe_failure(number));
}

}  // namespace tmsi::ledger
