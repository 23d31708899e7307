// The owner's side of sharing: slabs that other processes map. tmsi.h describes the calls.
#pragma once

#include "tmsi.h"

namespace tmsi::exports {

// Holds all of the ranges or none.
void hold(const tmsi_range* ranges, size_t count, tmsi_range* windows);
void let_go(const tmsi_range* windows, size_t count);

// Returns the number of descriptors. After a failure, none is open.
size_t make_descriptors(const tmsi_range* windows, size_t count, int32_t* descriptors,
                        uint64_t* sizes);

}  // namespace tmsi::exports
