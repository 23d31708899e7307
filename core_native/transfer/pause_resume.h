// Pause, resume and prepare, over several tags and devices. Each succeeds for all or for none.
#pragma once

#include "transfer/save.h"

namespace tmsi {

void pause(const std::vector<tmsi_request>& requests, const Discards& discards,
           const tmsi_options& options, Meter meter);
void resume(const std::vector<int32_t>& tags, const tmsi_options& options, Meter meter);
void prepare(const std::vector<tmsi_request>& requests, const Discards& discards,
             const tmsi_options& options);

}  // namespace tmsi
