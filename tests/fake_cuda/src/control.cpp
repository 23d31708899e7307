// What tests use to steer the fake: call counts, injected failures, capacity and leak counters.
#include <cstring>

#include "machine.h"

using namespace fake;

namespace {

struct Injection {
  std::string name;  // empty for any function
  long long countdown = 0;
  long long times = 0;
  CUresult error = CUDA_SUCCESS;
} injection;

std::vector<const char*>& call_log() {
  static auto* const log = new std::vector<const char*>;
  return *log;
}
bool logging = false;

template <class Ranges, class Size>
long long total(const Ranges& ranges, Size size) {
  size_t sum = 0;
  for (const auto& range : ranges) sum += size(range.second);
  return static_cast<long long>(sum);
}

}  // namespace

CUresult fake::count_call(const char* name) {
  Locked locked;
  ++machine().counters[name];
  ++machine().counters["calls"];
  if (logging) call_log().push_back(name);
  if (!injection.times || !(injection.name.empty() || injection.name == name)) return CUDA_SUCCESS;
  if (--injection.countdown > 0) return CUDA_SUCCESS;
  --injection.times;
  ++machine().counters["injected"];
  return injection.error;
}

extern "C" {

// Fails `times` calls of `name` (any function if empty), starting with the nth from now.
void fake_cuda_fail(const char* name, long long nth, long long times, int error) {
  Locked locked;
  injection = {name, nth, times, static_cast<CUresult>(error)};
}

void fake_cuda_log_calls(int on) {
  Locked locked;
  logging = on;
  if (on) call_log().clear();
}

const char* fake_cuda_logged_call(size_t index) {
  Locked locked;
  return index < call_log().size() ? call_log()[index] : nullptr;
}

void fake_cuda_set_capacity(int device, size_t bytes) {
  Locked locked;
  machine().devices[device].capacity = bytes;
}

void fake_cuda_set_neighbour(int device, size_t bytes) {
  Locked locked;
  machine().devices[device].neighbour = bytes;
}

// Makes this a platform that cannot export memory, whether or not it claims that it can.
void fake_cuda_refuse_exports(int claims_them) {
  Locked locked;
  machine().refuses_exports = true;
  machine().claims_exports = claims_them;
}

size_t fake_cuda_used(int device) {
  Locked locked;
  return machine().devices[device].in_use();
}

// One bit for each device that may use the address; zero if it is not mapped.
unsigned fake_cuda_access(CUdeviceptr address) {
  Locked locked;
  const Mapping* mapping = mapping_at(address);
  return mapping ? mapping->access : 0;
}

long long fake_cuda_counter(const char* name) {
  Locked locked;
  Machine& m = machine();
  const auto count = [](const auto& things) { return static_cast<long long>(things.size()); };
  const std::string key = name;
  if (key == "started") return m.started;
  if (key == "contexts") return m.devices[0].active + m.devices[1].active;
  if (key == "handles") return count(m.handles);
  if (key == "mappings") return count(m.mappings);
  if (key == "reservations") return count(m.reservations);
  if (key == "streams") return count(m.streams);
  if (key == "events") return count(m.events);
  if (key == "pinned_bytes") return total(m.pinned, [](const Pinned& range) { return range.size; });
  return m.counters[key];
}

}  // extern "C"
