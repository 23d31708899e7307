// Pause, resume and prepare, each all-or-nothing over several tags and devices.
#pragma once

#include <vector>

#include "transfer/save.h"

namespace tmsi {

void pause(const std::vector<tmsi_request>& requests, const Discards& discards,
           const tmsi_options& options, Meter meter);
void resume(const std::vector<int32_t>& tags, const tmsi_options& options, Meter meter);
void prepare(const std::vector<tmsi_request>& requests, const tmsi_options& options);

}  // namespace tmsi
