// Copies part of a paused tag's backup to other memory on its device. The tag stays paused.
#pragma once

#include <vector>

#include "registry/tag.h"

namespace tmsi {

// tmsi.h describes the arguments. Throws TMSI_NO_BACKUP if a chunk is not paused or was dropped.
void upload(Tag& tag, const std::vector<Address>& chunks, Address destination, Address staging);

}  // namespace tmsi
