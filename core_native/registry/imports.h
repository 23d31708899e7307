// A holder's side of sharing: windows of other processes' memory. They belong to no tag.
#pragma once

#include "device/device.h"

namespace tmsi::imports {

// Maps the slabs one after another, at new addresses, and returns the first.
Address map(Device& device, const int32_t* descriptors, const uint64_t* sizes, size_t count,
            Access access);

// After a failure the window is still imported, and the call can be made again.
void unmap(Address address);

bool contains(Address address);

}  // namespace tmsi::imports
