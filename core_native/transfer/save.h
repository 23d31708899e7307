// Brings the backups of one device's spans up to date.
#pragma once

#include <vector>

#include "registry/tag.h"
#include "support/meter.h"

namespace tmsi {

// Address ranges whose contents need not be kept.
class Discards {
 public:
  Discards(const tmsi_range* ranges, size_t count);
  bool cover(Address chunk) const;

 private:
  std::vector<tmsi_range> merged_;
};

struct SaveItem {
  Span* span;
  bool to_disk;
  uint64_t* moved_bytes;  // is increased by what crosses the link
};

// Both leave the backups in a state that must be dropped if they throw.
void save(Device& device, const std::vector<SaveItem>& items, const Discards& discards,
          const tmsi_options& options, Meter meter);

// Gets the host memory and disk space that save() would need now. It copies nothing, so the device
// may be at work on the spans meanwhile.
void make_room(Device& device, const std::vector<SaveItem>& items, const tmsi_options& options);

}  // namespace tmsi
