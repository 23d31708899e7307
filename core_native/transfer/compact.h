// Frees the physical memory that lies unused between the live parts of slabs.
#pragma once

#include "device/device.h"

namespace tmsi {

// Stops once the device has `wanted_free` bytes free. Live memory is unmapped for a moment, so no
// other thread may use the device meanwhile.
void compact(Device& device, size_t wanted_free);

}  // namespace tmsi
