// Compiles the kernels with the NVRTC that torch ships, opened at run time.
#pragma once

#include <string>
#include <utility>

namespace tmsi::nvrtc {

// The path or name to open. Until it is set there is no NVRTC.
void set_library(const std::string& library);

std::pair<int, int> version();

// Machine code for an architecture such as 90. Each is compiled once.
const std::string& kernels_for(int architecture);

}  // namespace tmsi::nvrtc
