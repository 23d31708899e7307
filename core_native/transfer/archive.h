// An archive: host buffers written to disk once, to be read to any device, also by forked children.
#pragma once

#include <vector>

#include "store/disk_file.h"
#include "support/meter.h"

namespace tmsi {

class Archive {
 public:
  explicit Archive(const std::string& folder) : file_(folder) {}

  void write(const std::vector<tmsi_range>& pieces, Meter meter);
  // `addresses` say where each piece goes, in the order of writing. 0 skips a piece.
  void read(const std::vector<Address>& addresses, int device, Meter meter);

 private:
  // Pieces lie end to end in the file, which is written, read and checksummed in chunks.
  size_t total() const { return starts_.back(); }
  size_t bytes_in(size_t chunk) const;
  template <typename Copy>
  void for_each_part(size_t chunk, const Copy& copy) const;

  DiskFile file_;
  std::vector<size_t> starts_ = {0};  // of each piece, and then the end of the last
  std::vector<codec::Hash> checksums_;
};

}  // namespace tmsi
