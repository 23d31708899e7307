// Brings the backups of one device's spans up to date.
#pragma once

#include <vector>

#include "registry/tag.h"
#include "support/meter.h"

namespace tmsi {

// Address ranges whose contents need no backup.
class Discards {
 public:
  explicit Discards(std::vector<tmsi_range> ranges);
  bool cover(Address chunk) const;

 private:
  std::vector<tmsi_range> merged_;
};

struct SaveItem {
  Span* span;
  bool to_disk;
  uint64_t* copied_bytes;  // increased by the bytes that are copied
};

// If either function throws, the backups must be dropped.
void save(Device& device, const std::vector<SaveItem>& items, const Discards& discards,
          const tmsi_options& options, Meter meter);

// Gets the host memory and disk space that save() would need now. It copies nothing, so the device
// may be at work on the spans meanwhile.
void make_room(Device& device, const std::vector<SaveItem>& items, const Discards& discards,
               const tmsi_options& options);

}  // namespace tmsi
