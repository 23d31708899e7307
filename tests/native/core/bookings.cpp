// Processes that pause together, on a machine with little memory.
//
// The processes, their locks and their pages are real. Only /proc/meminfo is ours: it shows a limit
// less the backup pages that the kernel counts in them. A folder of the test's stands for /dev/shm.
#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <filesystem>
#include <fstream>

#include "harness.h"
#include "support/booking.h"
#include "support/ledger.h"

namespace {

constexpr size_t kRanks = 8;
constexpr size_t kSpare = 256 * kMiB;
constexpr size_t kBackup = 16 * kMiB;

struct Machine {
  std::atomic<int64_t> limit;
  std::atomic<pid_t> ranks[kRanks];
  std::atomic<size_t> ready, finished, succeeded;
  std::atomic<bool> go, leave;
}* machine;

void start_machine(size_t room) {
  void* shared =
      mmap(nullptr, sizeof(Machine), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  machine = new (shared) Machine{};
  machine->limit = static_cast<int64_t>(room + kSpare);
}

// Backups and buffers are the private pages that a fork would not copy.
int64_t used_bytes() {
  int64_t used = 0, kib = 0;
  for (const pid_t rank : machine->ranks) {
    std::ifstream ranges("/proc/" + std::to_string(rank) + "/smaps");
    for (std::string line; std::getline(ranges, line);) {
      if (line.rfind("Anonymous:", 0) == 0) kib = std::stol(line.substr(10));
      if (line.rfind("VmFlags:", 0) == 0 && line.find(" dc") != line.npos) used += kib * 1024;
    }
  }
  return used;
}

void wait_until(const std::function<bool()>& condition) {
  for (int waited_ms = 0; !condition(); ++waited_ms) {
    CHECK(waited_ms < 120000);
    usleep(1000);
  }
}

pid_t start(const std::function<void()>& body) {
  const pid_t child = fork();
  if (child > 0) return child;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  body();
  _exit(0);
}

int wait_for(pid_t child, int options = 0) {
  int status = -1;
  waitpid(child, &status, options);
  return status;
}

tmsi_options unpacked() {
  tmsi_options options = default_options();
  options.pack = options.skip_unchanged = 0;
  return options;
}

void run_rank() {
  const int32_t tag = new_tag();
  const Segment segment(tag, TMSI_KIND_HOST, 0, kBackup);
  OK(tmsi_warm(0));
  ++machine->ready;
  wait_until([] { return machine->go.load(); });
  const tmsi_status status = pause_tag(tag, unpacked());
  CHECK(status == TMSI_OK || (status == TMSI_BACKUP_FAILED && segment.intact()));
  machine->succeeded += status == TMSI_OK;
  ++machine->finished;
  wait_until([] { return machine->leave.load(); });
  OK(resume_tag(tag, unpacked()));
  CHECK(segment.intact());
}

size_t pauses_that_succeed(size_t backups_that_fit) {
  start_machine(backups_that_fit * kBackup + kMiB);
  for (auto& rank : machine->ranks) rank = start(run_rank);
  wait_until([] { return machine->ready == kRanks; });
  machine->limit += used_bytes();
  machine->go = true;
  wait_until([] { return machine->finished == kRanks; });
  CHECK(used_bytes() + static_cast<int64_t>(kSpare) <= machine->limit);
  CHECK(tmsi::ledger::total() == 0);
  machine->leave = true;
  for (const pid_t rank : machine->ranks) CHECK(wait_for(rank) == 0);
  return machine->succeeded;
}

tmsi_status cycle(size_t size) {
  const int32_t tag = new_tag();
  const Segment segment(tag, TMSI_KIND_HOST, 0, size);
  const tmsi_status status = pause_tag(tag, unpacked());
  OK(resume_tag(tag, unpacked()));
  CHECK(segment.intact());
  return status;
}

}  // namespace

extern "C" {

FILE* __real_fopen(const char* path, const char* mode);
int __real_open(const char* path, int flags, mode_t mode);

FILE* __wrap_fopen(const char* path, const char* mode) {
  if (!machine || std::strcmp(path, "/proc/meminfo") != 0) return __real_fopen(path, mode);
  FILE* file = fmemopen(nullptr, 100, "w+");
  std::fprintf(file, "MemAvailable: %ld kB\n", (machine->limit - used_bytes()) / 1024);
  std::rewind(file);
  usleep(20000);  // so that the figure is out of date, as it would be after a preemption
  return file;
}

int __wrap_open(const char* path, int flags, mode_t mode) {
  const bool is_ledger = std::strcmp(path, "/dev/shm") == 0;
  return __real_open(is_ledger ? default_options().folder : path, flags, mode);
}

}  // extern "C"

TEST(of_eight_ranks_that_pause_together_as_many_succeed_as_fit) {
  for (const size_t fit : {3, 8}) CHECK(pauses_that_succeed(fit) == fit);
  CHECK(std::filesystem::is_empty(default_options().folder));
}

TEST(a_stopped_process_keeps_its_booking_and_a_dead_one_does_not) {
  start_machine(2 * kBackup);
  const pid_t holder = start([] {
    tmsi::HostBooking booking(2 * kBackup);
    booking.taken(kBackup / 2);
    // A child that outlives it, as a data loader's worker can.
    if (fork() == 0) {
      ++machine->ready;
      wait_until([] { return machine->leave.load(); });
      _exit(0);
    }
    raise(SIGSTOP);
  });
  CHECK(WIFSTOPPED(wait_for(holder, WUNTRACED)));
  wait_until([] { return machine->ready == 1; });
  CHECK(tmsi::ledger::total() == kBackup * 3 / 2);
  OK(cycle(kBackup / 2));
  CHECK(cycle(kBackup) == TMSI_BACKUP_FAILED && std::strstr(tmsi_last_error(), "booked 24.00 MiB"));
  kill(holder, SIGKILL);
  wait_for(holder);
  CHECK(tmsi::ledger::total() == 0);
  OK(cycle(2 * kBackup));
  machine->leave = true;
}
