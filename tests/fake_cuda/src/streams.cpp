// Streams, events and graph capture of the fake driver.
//
// Work on the default stream runs at once. Work on any other stream runs as late as CUDA allows:
// when the host, or the default stream, waits for it.
#include <utility>

#include "machine.h"

namespace fake {
namespace {

thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

bool is_default(CUstream stream) {
  return !stream || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD;
}

std::shared_ptr<Stream> find(CUstream stream) {
  const auto found = machine().streams.find(stream);
  return found == machine().streams.end() ? nullptr : found->second;
}

void run(int device, const Work& work) {
  if (const CUresult error = work()) {
    machine().devices[device].error = error;
    ++machine().counters["faults"];
  }
}

void run_until(Stream& stream, uint64_t position) {
  while (stream.done < position && !stream.queue.empty()) {
    const Work work = std::move(stream.queue.front());
    stream.queue.pop_front();
    run(stream.device, work);
    ++stream.done;
    stream.queries = 0;
  }
}

// A real context would stay broken. Reporting a fault once lets the tests after it still run.
CUresult take_error(int device) {
  return std::exchange(machine().devices[device].error, CUDA_SUCCESS);
}

CUresult invalidate(Graph& capture) {
  capture.invalid = true;
  return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
}

Event* find(CUevent event) {
  return machine().events.count(event) ? reinterpret_cast<Event*>(event) : nullptr;
}

}  // namespace

CUresult submit(CUstream handle, Work work) {
  FAKE_TRY(need_context());
  if (is_default(handle)) {
    run(current_device(), work);
    return CUDA_SUCCESS;
  }
  const auto stream = find(handle);
  if (!stream) return CUDA_ERROR_INVALID_HANDLE;
  if (stream->capture) {
    stream->capture->work.push_back(std::move(work));
  } else {
    stream->queue.push_back(std::move(work));
  }
  return CUDA_SUCCESS;
}

CUresult submit_and_wait(CUstream handle, Work work) {
  FAKE_TRY(submit(handle, std::move(work)));
  if (const auto stream = find(handle)) run_until(*stream, UINT64_MAX);
  return CUDA_SUCCESS;
}

CUresult refuse_during_capture() {
  if (capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return CUDA_SUCCESS;
  for (const auto& entry : machine().streams) {
    Graph* capture = entry.second->capture.get();
    if (!capture || capture->mode == CU_STREAM_CAPTURE_MODE_RELAXED) continue;
    const bool global = capture->mode == CU_STREAM_CAPTURE_MODE_GLOBAL &&
                        capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
    if (global || capture->thread == std::this_thread::get_id()) return invalidate(*capture);
  }
  return CUDA_SUCCESS;
}

void finish(int device) {
  for (const auto& entry : machine().streams) {
    if (entry.second->device == device) run_until(*entry.second, UINT64_MAX);
  }
}

}  // namespace fake

using namespace fake;

CUresult cuCtxSynchronize() {
  Locked locked;
  FAKE_TRY(need_context());
  for (const auto& entry : machine().streams) {
    const Stream& stream = *entry.second;
    if (stream.capture && stream.device == current_device()) return invalidate(*stream.capture);
  }
  finish(current_device());
  return take_error(current_device());
}

CUresult cuStreamCreateWithPriority(CUstream* handle, unsigned, int priority) {
  Locked locked;
  FAKE_TRY(need_context());
  const auto stream = std::make_shared<Stream>();
  stream->device = current_device();
  stream->priority = priority;
  *handle = reinterpret_cast<CUstream>(stream.get());
  machine().streams[*handle] = stream;
  return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream* handle, unsigned flags) {
  return cuStreamCreateWithPriority(handle, flags, 0);
}

CUresult cuStreamDestroy(CUstream handle) {
  Locked locked;
  const auto stream = find(handle);
  if (!stream) return CUDA_ERROR_INVALID_HANDLE;
  run_until(*stream, UINT64_MAX);
  machine().streams.erase(handle);
  return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream handle) {
  Locked locked;
  FAKE_TRY(need_context());
  FAKE_TRY(refuse_during_capture());
  if (is_default(handle)) return take_error(current_device());
  const auto stream = find(handle);
  if (!stream) return CUDA_ERROR_INVALID_HANDLE;
  if (stream->capture) return invalidate(*stream->capture);
  run_until(*stream, UINT64_MAX);
  return take_error(stream->device);
}

// Queued work is done by the fourth time of asking.
CUresult cuStreamQuery(CUstream handle) {
  Locked locked;
  const auto stream = find(handle);
  if (stream && !stream->queue.empty() && ++stream->queries % 4) return CUDA_ERROR_NOT_READY;
  return cuStreamSynchronize(handle);
}

CUresult cuEventCreate(CUevent* handle, unsigned flags) {
  Locked locked;
  FAKE_TRY(need_context());
  auto* event = new Event;
  event->interprocess = flags & CU_EVENT_INTERPROCESS;
  *handle = reinterpret_cast<CUevent>(event);
  machine().events.insert(*handle);
  return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent handle) {
  Locked locked;
  delete find(handle);
  return machine().events.erase(handle) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}

CUresult cuEventRecord(CUevent handle, CUstream on) {
  Locked locked;
  FAKE_TRY(need_context());
  Event* event = find(handle);
  const auto stream = find(on);
  if (!event || (!stream && !is_default(on))) return CUDA_ERROR_INVALID_HANDLE;
  event->stream = stream;
  event->capture = stream ? stream->capture : nullptr;
  event->position = stream ? stream->done + stream->queue.size() : 0;
  // Another process cannot run this one's queue.
  if (stream && event->interprocess) run_until(*stream, event->position);
  return CUDA_SUCCESS;
}

CUresult cuEventSynchronize(CUevent handle) {
  Locked locked;
  const Event* event = find(handle);
  if (!event) return CUDA_ERROR_INVALID_HANDLE;
  FAKE_TRY(refuse_during_capture());
  if (!event->stream) return CUDA_SUCCESS;
  run_until(*event->stream, event->position);
  return take_error(event->stream->device);
}

CUresult cuEventQuery(CUevent handle) { return cuEventSynchronize(handle); }

CUresult cuStreamWaitEvent(CUstream on, CUevent handle, unsigned) {
  Locked locked;
  const Event* event = find(handle);
  if (!event) return CUDA_ERROR_INVALID_HANDLE;
  if (!event->stream) return CUDA_SUCCESS;
  if (event->capture && event->capture == event->stream->capture) {
    if (const auto joining = find(on)) joining->capture = event->capture;
    return CUDA_SUCCESS;
  }
  return submit(on, [stream = event->stream, position = event->position] {
    run_until(*stream, position);
    return CUDA_SUCCESS;
  });
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus* status) {
  Locked locked;
  const auto stream = find(handle);
  *status = !stream || !stream->capture ? CU_STREAM_CAPTURE_STATUS_NONE
            : stream->capture->invalid  ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                        : CU_STREAM_CAPTURE_STATUS_ACTIVE;
  return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode mode) {
  Locked locked;
  const auto stream = find(handle);
  if (!stream || stream->capture) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  stream->capture =
      std::make_shared<Graph>(Graph{{}, machine().next_id++, mode, std::this_thread::get_id()});
  return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph* graph) {
  Locked locked;
  const auto stream = find(handle);
  if (!stream || !stream->capture) return CUDA_ERROR_ILLEGAL_STATE;
  const auto capture = stream->capture;
  for (const auto& entry : machine().streams) {
    if (entry.second->capture == capture) entry.second->capture = nullptr;
  }
  *graph = capture->invalid ? nullptr : reinterpret_cast<CUgraph>(new Graph(*capture));
  return capture->invalid ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS;
}
