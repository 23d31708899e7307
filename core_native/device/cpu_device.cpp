// The CPU backend: anonymous pages stand in for GPU memory, and streams do their work at once.
#include <sys/mman.h>

#include <cerrno>
#include <cstring>
#include <optional>

#include "codec/reference.h"
#include "device/device.h"
#include "support/host_limits.h"
#include "support/parallel.h"

namespace tmsi {
namespace {

void protect(Address address, size_t size, int protection) {
  if (mprotect(pointer(address), size, protection) == 0) return;
  throw Error(TMSI_OUT_OF_MEMORY, "mprotect failed: " + describe_errno(errno));
}

[[noreturn]] void refuse_to_share() {
  throw Error(TMSI_NOT_SHAREABLE, "the CPU backend cannot share memory between processes");
}

struct CpuMemory final : Memory {
  Address reserve(size_t size) override {
    char* memory = map_aligned(size, PROT_NONE);
    if (!memory) throw Error(TMSI_OUT_OF_MEMORY, "mmap failed: " + describe_errno(errno));
    return address_of(memory);
  }
  void unreserve(Address address, size_t size) override { munmap(pointer(address), size); }
  // The pages belong to their address, so a handle only records where it was mapped.
  Handle create(size_t) override { return address_of(new char* {}); }
  void release(Handle handle, size_t size) override {
    const std::unique_ptr<char*> pages(reinterpret_cast<char**>(handle));
    if (*pages) forget(*pages, size);
  }
  void map(Address address, size_t size, Handle handle, Access) override {
    protect(address, size, PROT_READ | PROT_WRITE);
    *reinterpret_cast<char**>(handle) = pointer(address);
  }
  void unmap(Address address, size_t size) override { protect(address, size, PROT_NONE); }
  size_t free_bytes() override { return tightest(host_limits()).left; }
  void synchronize() override {}

  int export_descriptor(Handle) override { refuse_to_share(); }
  Handle import_descriptor(int) override { refuse_to_share(); }

  Address allocate_ordinary(size_t size) override { return address_of(::operator new(size)); }
  void free_ordinary(Address address) override { ::operator delete(pointer(address)); }

  bool pin(char*, size_t) override { return false; }
  void unpin(char*) override {}
  Address device_address(char* memory) override { return address_of(memory); }
};

class CpuStreams final : public Streams {
  void warm() override {
    if (!buffers_) buffers_.emplace(kStreams * kChunk);
  }
  bool has_kernels() const override { return true; }
  char* buffer(size_t stream) override { return buffers_->data() + stream * kChunk; }

  void copy_out(size_t, char* to, Address from, size_t size) override {
    std::memcpy(to, pointer(from), size);
  }
  void copy_in(size_t, Address to, const char* from, size_t size) override {
    std::memcpy(pointer(to), from, size);
  }
  void copy_by_kernel(size_t, Address, Address, size_t) override { never(); }
  void fill(size_t, Address to, unsigned char value, size_t size) override {
    std::memset(pointer(to), value, size);
  }
  void survey(size_t stream, size_t count) override {
    auto* table = reinterpret_cast<codec::Survey*>(buffer(stream));
    const codec::Key& key = codec::process_key();
    parallel_for(count, cpu_workers(), [&](size_t i, size_t) { codec::survey(key, table[i]); });
  }
  void pack(size_t, const codec::Batch&, size_t) override { never(); }
  void unpack(size_t, const codec::Batch&, size_t) override { never(); }
  void wait(size_t) override {}
  bool idle(size_t) override { return true; }

  static void never() { throw Error(TMSI_INTERNAL, "the CPU backend neither packs nor pins"); }

  std::optional<HostPages> buffers_;
};

}  // namespace

Device make_cpu_device() {
  return {TMSI_CPU, std::make_unique<CpuMemory>(), std::make_unique<CpuStreams>(),
          std::make_unique<CpuStreams>()};
}

}  // namespace tmsi
