// Notices when torch starts to use another GPU, which then needs access to the memory in tags.
#pragma once

#include "device/device.h"

namespace tmsi {

// Call it before memory is allocated on the device. It does nothing if no other GPU can reach it.
void watch_for_peers(Device& device);

}  // namespace tmsi
