// Graphs in the fake libcudart. A replay repeats the copies and fills that were captured.
#include "runtime.h"

using namespace fake;

extern "C" {

int cudaThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return cuThreadExchangeStreamCaptureMode(mode);
}

int cudaStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  return RUN(cuStreamBeginCapture(stream, mode));
}

int cudaStreamEndCapture(CUstream stream, CUgraph* graph) {
  return RUN(cuStreamEndCapture(stream, graph));
}

int cudaStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return cuStreamIsCapturing(stream, status);
}

int cudaStreamGetCaptureInfo_v2(CUstream stream, CUstreamCaptureStatus* status,
                                unsigned long long* id, Graph** graph) {
  Locked locked;
  cuStreamIsCapturing(stream, status);
  if (*status == CU_STREAM_CAPTURE_STATUS_NONE) return CUDA_SUCCESS;
  Graph* capture = machine().streams[stream]->capture.get();
  if (id) *id = capture->id;
  if (graph) *graph = capture;
  return CUDA_SUCCESS;
}

int cudaStreamGetCaptureInfo(CUstream stream, CUstreamCaptureStatus* status, unsigned long long* id,
                             Graph** graph) {
  return cudaStreamGetCaptureInfo_v2(stream, status, id, graph);
}

// torch warns about a graph with no nodes, and kernels leave none here.
int cudaGraphGetNodes(Graph*, void** nodes, size_t* count) {
  *count = nodes ? 0 : 1;
  return CUDA_SUCCESS;
}

int cudaGraphInstantiateWithFlags(Graph** executable, Graph* graph) {
  *executable = new Graph(*graph);
  return CUDA_SUCCESS;
}

int cudaGraphInstantiate(Graph** executable, Graph* graph) {
  return cudaGraphInstantiateWithFlags(executable, graph);
}

int cudaGraphLaunch(Graph* executable, CUstream stream) {
  Locked locked;
  for (const Work& work : executable->work) FAKE_TRY(RUN(submit(stream, work)));
  return CUDA_SUCCESS;
}

int cudaGraphDestroy(Graph* graph) {
  delete graph;
  return CUDA_SUCCESS;
}

int cudaGraphExecDestroy(Graph* executable) { return cudaGraphDestroy(executable); }

}  // extern "C"
