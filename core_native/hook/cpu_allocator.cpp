// torch has no public way to choose the CPU allocator for a while, so its libraries' global offset
// tables are rewritten. All ELF handling is in this file.
#include "hook/cpu_allocator.h"

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <mutex>
#include <utility>
#include <vector>

#include "registry/registry.h"

namespace tmsi {
namespace {

constexpr const char* kAllocSymbol = "_ZN3c109alloc_cpuEm";
constexpr const char* kFreeSymbol = "_ZN3c108free_cpuEPv";

void* (*torch_alloc)(size_t);
void (*torch_free)(void*);
thread_local int32_t current_zone = -1;

__attribute__((noinline)) void* allocate_in_region(size_t size) noexcept {
  void* memory = nullptr;
  if (tmsi_alloc(current_zone, TMSI_CPU, size, &memory) == TMSI_OK) return memory;
  retry_or_warn([] {
    warn(std::string("a CPU tensor was allocated outside its region, because ") +
         tmsi_last_error());
  });
  return nullptr;
}

// torch expects memory or an exception of its own, so its allocator gets what we cannot serve. That
// exception passes through here, and the wheel's C++ runtime is not torch's: use no destructor.
void* routed_alloc(size_t size) {
  const bool ours = current_zone >= 0 && size > 0 && !registry::forked();
  void* memory = ours ? allocate_in_region(size) : nullptr;
  return memory ? memory : torch_alloc(size);
}

void routed_free(void* memory) {
  if (!registry::owns(address_of(memory))) return torch_free(memory);
  if (!registry::forked()) tmsi_free(memory);
}

struct TableEntry {
  void** place;
  bool read_only;
};

struct Search {
  const char* symbol;
  std::vector<TableEntry> entries;
};

struct Tables {
  const ElfW(Sym) * symbols = nullptr;
  const char* names = nullptr;
  std::pair<Address, size_t> relocations[2];  // for calls, and for data
};

Tables read_tables(const dl_phdr_info& object, const ElfW(Dyn) * entry) {
  Tables tables;
  for (; entry->d_tag != DT_NULL; ++entry) {
    const Address value = entry->d_un.d_val;
    // glibc has made these addresses absolute, and other loaders have not.
    const Address address = value < object.dlpi_addr ? object.dlpi_addr + value : value;
    if (entry->d_tag == DT_SYMTAB) tables.symbols = reinterpret_cast<const ElfW(Sym)*>(address);
    if (entry->d_tag == DT_STRTAB) tables.names = pointer(address);
    if (entry->d_tag == DT_JMPREL) tables.relocations[0].first = address;
    if (entry->d_tag == DT_PLTRELSZ) tables.relocations[0].second = value;
    if (entry->d_tag == DT_RELA) tables.relocations[1].first = address;
    if (entry->d_tag == DT_RELASZ) tables.relocations[1].second = value;
  }
  return tables;
}

Address page_of(Address address) { return address & ~static_cast<Address>(getpagesize() - 1); }

int find_entries(dl_phdr_info* object, size_t, void* context) {
  if (!std::strstr(object->dlpi_name, "libc10.so") && !std::strstr(object->dlpi_name, "libtorch")) {
    return 0;
  }
  Tables tables;
  Address read_only_from = 0, read_only_to = 0;
  for (size_t i = 0; i < object->dlpi_phnum; ++i) {
    const ElfW(Phdr) & header = object->dlpi_phdr[i];
    const Address start = object->dlpi_addr + header.p_vaddr;
    if (header.p_type == PT_DYNAMIC) {
      tables = read_tables(*object, reinterpret_cast<const ElfW(Dyn)*>(start));
    } else if (header.p_type == PT_GNU_RELRO) {
      read_only_from = page_of(start);
      read_only_to = page_of(start + header.p_memsz);
    }
  }
  Search& search = *static_cast<Search*>(context);
  for (const auto& [table, bytes] : tables.relocations) {
    const auto* relocations = reinterpret_cast<const ElfW(Rela)*>(table);
    for (size_t i = 0; i < bytes / sizeof *relocations; ++i) {
      const size_t symbol = ELF64_R_SYM(relocations[i].r_info);
      if (symbol == 0 ||
          std::strcmp(tables.names + tables.symbols[symbol].st_name, search.symbol)) {
        continue;
      }
      const Address place = object->dlpi_addr + relocations[i].r_offset;
      search.entries.push_back(
          {reinterpret_cast<void**>(place), place >= read_only_from && place < read_only_to});
    }
  }
  return 0;
}

[[noreturn]] void fail(const std::string& reason) {
  throw Error(TMSI_INTERNAL, "CPU regions do not work with this build of torch: " + reason);
}

void redirect(const char* symbol, void* replacement) {
  Search search = {symbol, {}};
  search.entries.reserve(256);  // so that nothing is thrown through the loader
  dl_iterate_phdr(find_entries, &search);
  if (search.entries.empty()) fail(std::string("nothing links to ") + symbol);
  for (const TableEntry& entry : search.entries) {
    char* page = pointer(page_of(address_of(entry.place)));
    if (entry.read_only && mprotect(page, 1, PROT_READ | PROT_WRITE) != 0)
      fail(describe_errno(errno));
    __atomic_store_n(entry.place, replacement, __ATOMIC_RELEASE);
    if (entry.read_only) mprotect(page, 1, PROT_READ);
  }
}

}  // namespace

void hook_cpu_allocator() {
  static std::mutex mutex;
  static bool hooked = false;
  std::lock_guard lock(mutex);
  if (hooked) return;
  void* c10 = dlopen("libc10.so", RTLD_NOW | RTLD_NOLOAD);
  if (!c10) fail("libc10.so is not loaded");
  torch_alloc = reinterpret_cast<decltype(torch_alloc)>(dlsym(c10, kAllocSymbol));
  torch_free = reinterpret_cast<decltype(torch_free)>(dlsym(c10, kFreeSymbol));
  if (!torch_alloc || !torch_free) fail("libc10.so lacks alloc_cpu or free_cpu");
  // free_cpu first, so that none of our memory can reach torch's own.
  redirect(kFreeSymbol, reinterpret_cast<void*>(routed_free));
  redirect(kAllocSymbol, reinterpret_cast<void*>(routed_alloc));
  hooked = true;
}

int32_t route_cpu(int32_t zone) noexcept { return std::exchange(current_zone, zone); }

}  // namespace tmsi
