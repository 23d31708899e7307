// The CPU backend: anonymous pages stand where GPU memory would, and lanes do their work at once.
#include <sys/mman.h>

#include <cerrno>
#include <cstring>
#include <optional>

#include "codec/reference.h"
#include "device/device.h"
#include "support/error.h"
#include "support/host_limits.h"
#include "support/parallel.h"

namespace tmsi {
namespace {

class CpuDevice final : public Device {
 public:
  CpuDevice() : Device(TMSI_CPU) {}

  Address reserve(size_t size) override {
    char* memory = map_aligned(size, PROT_NONE);
    if (!memory) throw Error(TMSI_OUT_OF_MEMORY, "mmap failed: " + describe_errno(errno));
    return address_of(memory);
  }
  void unreserve(Address address, size_t size) override { munmap(pointer(address), size); }
  Handle create(size_t) override { return 0; }
  void map(Address address, size_t size, Handle) override {
    protect(address, size, PROT_READ | PROT_WRITE);
  }
  void unmap(Address address, size_t size) override { protect(address, size, PROT_NONE); }
  void release(Address address, size_t size, Handle) override { forget(pointer(address), size); }
  size_t free_bytes() override { return host_available_bytes(); }
  void synchronize() override {}

  Address allocate_ordinary(size_t size) override { return address_of(::operator new(size)); }
  void free_ordinary(Address address) override { ::operator delete(pointer(address)); }

  bool pin(char*, size_t) override { return false; }
  void unpin(char*) override {}
  Address reach(char* memory) override { return address_of(memory); }

  void warm() override {
    if (!buffers_) buffers_.emplace(kLanes * kChunk);
  }
  bool has_kernels() const override { return true; }
  char* buffer(size_t lane) override { return buffers_->data() + lane * kChunk; }

  void copy_out(size_t, char* to, Address from, size_t size) override {
    std::memcpy(to, pointer(from), size);
  }
  void copy_in(size_t, Address to, const char* from, size_t size) override {
    std::memcpy(pointer(to), from, size);
  }
  void copy_by_kernel(size_t lane, Address to, Address from, size_t size) override {
    copy_in(lane, to, pointer(from), size);
  }
  void fill(size_t, Address to, unsigned char value, size_t size) override {
    std::memset(pointer(to), value, size);
  }
  void survey(size_t lane, size_t count) override {
    auto* table = reinterpret_cast<codec::Survey*>(buffer(lane));
    const codec::Key& key = codec::process_key();
    parallel_for(count, cpu_workers(), [&](size_t i, size_t) { codec::survey(key, table[i]); });
  }
  void pack(size_t, const codec::Batch& batch, size_t count) override {
    for (size_t i = 0; i < count; ++i) codec::pack(batch.jobs[i]);
  }
  void unpack(size_t, const codec::Batch& batch, size_t count) override {
    for (size_t i = 0; i < count; ++i) codec::unpack(batch.jobs[i]);
  }
  void wait(size_t) override {}
  bool idle(size_t) override { return true; }

 private:
  static void protect(Address address, size_t size, int protection) {
    if (mprotect(pointer(address), size, protection) == 0) return;
    throw Error(TMSI_OUT_OF_MEMORY, "mprotect failed: " + describe_errno(errno));
  }

  std::optional<HostPages> buffers_;
};

}  // namespace

std::unique_ptr<Device> make_cpu_device() { return std::make_unique<CpuDevice>(); }

}  // namespace tmsi
