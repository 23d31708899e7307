#include "hook/links.h"

#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <utility>
#include <vector>

#include "support/error.h"
#include "support/sizes.h"

namespace tmsi {
namespace {

struct TableEntry {
  void** place;
  bool read_only;
};

struct Search {
  const char* symbol;
  Libraries libraries;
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
  Search& search = *static_cast<Search*>(context);
  const bool of_torch =
      std::strstr(object->dlpi_name, "libc10") || std::strstr(object->dlpi_name, "libtorch");
  if (search.libraries == Libraries::kTorch && !of_torch) return 0;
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

}  // namespace

size_t redirect(const char* symbol, void* replacement, Libraries libraries) {
  Search search = {symbol, libraries, {}};
  dl_iterate_phdr(find_entries, &search);
  for (const TableEntry& entry : search.entries) {
    char* page = pointer(page_of(address_of(entry.place)));
    if (entry.read_only && mprotect(page, 1, PROT_READ | PROT_WRITE) != 0) {
      throw Error(TMSI_INTERNAL,
                  std::string("cannot redirect ") + symbol + ": " + describe_errno(errno));
    }
    __atomic_store_n(entry.place, replacement, __ATOMIC_RELEASE);
    if (entry.read_only) mprotect(page, 1, PROT_READ);
  }
  return search.entries.size();
}

}  // namespace tmsi
