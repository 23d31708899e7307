// The cuBLAS calls whose results torch looks at. Every other one succeeds and does nothing.

namespace {

int handle(void** out) {
  static char anything;
  *out = &anything;
  return 0;
}

}  // namespace

extern "C" {

int cublasCreate_v2(void** out) { return handle(out); }
int cublasLtCreate(void** out) { return handle(out); }
int cublasLtMatmulDescCreate(void** out) { return handle(out); }
int cublasLtMatrixLayoutCreate(void** out) { return handle(out); }
int cublasLtMatmulPreferenceCreate(void** out) { return handle(out); }

int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*,
                                   int* found) {
  *found = 1;
  return 0;
}

}  // extern "C"
