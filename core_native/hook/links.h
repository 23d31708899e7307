// Redirects calls between libraries, by rewriting their global offset tables.
#pragma once

#include <cstddef>

namespace tmsi {

enum class Libraries { kTorch, kAll };  // of those that are loaded now

// Returns the number of links that it changed.
size_t redirect(const char* symbol, void* replacement, Libraries libraries);

}  // namespace tmsi
