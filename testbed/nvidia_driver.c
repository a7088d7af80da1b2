/* A stand-in for libcuda.so.1 and libnvidia-ml.so.1 that shows one node of eight H100s and computes nothing.
 * It is enough for vLLM to choose its CUDA platform and to get as far as starting its workers.
 * Each call of cuInit appends the caller's process ID to the file that $STAND_IN_CUINIT_LOG names. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SUCCESS = 0, NOT_INITIALIZED = 3, NOT_SUPPORTED = 801, NVML_NOT_SUPPORTED = 3, GPUS = 8 };
static int initialised;

int cuInit(unsigned flags) {
  const char *path = getenv("STAND_IN_CUINIT_LOG");
  FILE *log = path ? fopen(path, "a") : NULL;
  if (log) {
    fprintf(log, "%d\n", getpid());
    fclose(log);
  }
  initialised = 1;
  return SUCCESS;
}

int cuDeviceGetCount(int *count) {
  *count = initialised ? GPUS : 0;
  return initialised ? SUCCESS : NOT_INITIALIZED;
}

int cuDriverGetVersion(int *version) { *version = 13000; return SUCCESS; }
static int unsupported(void) { return initialised ? NOT_SUPPORTED : NOT_INITIALIZED; }

/* The CUDA runtime takes every function through this. */
int cuGetProcAddress_v2(const char *name, void **function, int version, unsigned long flags, int *status) {
  *function = !strcmp(name, "cuInit") ? (void *)cuInit
    : !strcmp(name, "cuDriverGetVersion") ? (void *)cuDriverGetVersion
    : !strcmp(name, "cuDeviceGetCount") ? (void *)cuDeviceGetCount
    : !strcmp(name, "cuGetProcAddress") ? (void *)cuGetProcAddress_v2
    : (void *)unsupported;
  if (status) *status = SUCCESS;
  return SUCCESS;
}

/* vLLM's kernels link against these. */
#define UNSUPPORTED(name) int name(void) { return unsupported(); }
UNSUPPORTED(cuCtxGetCurrent) UNSUPPORTED(cuCtxSetCurrent) UNSUPPORTED(cuDeviceGetAttribute)
UNSUPPORTED(cuDevicePrimaryCtxRetain) UNSUPPORTED(cuGetErrorString) UNSUPPORTED(cuMemAddressFree)
UNSUPPORTED(cuMemAddressReserve) UNSUPPORTED(cuMemCreate) UNSUPPORTED(cuMemGetAllocationGranularity)
UNSUPPORTED(cuMemMap) UNSUPPORTED(cuMemRelease) UNSUPPORTED(cuMemSetAccess) UNSUPPORTED(cuMemUnmap)
UNSUPPORTED(cuPointerGetAttribute) UNSUPPORTED(cuTensorMapEncodeTiled)

int nvmlInit(void) { return SUCCESS; }
int nvmlInit_v2(void) { return SUCCESS; }
int nvmlInitWithFlags(unsigned flags) { return SUCCESS; }
int nvmlShutdown(void) { return SUCCESS; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = GPUS; return SUCCESS; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **gpu) { *gpu = (void *)(index + 1L); return SUCCESS; }
int nvmlDeviceGetCudaComputeCapability(void *gpu, int *major, int *minor) { *major = 9; *minor = 0; return SUCCESS; }
int nvmlDeviceGetName(void *gpu, char *name, unsigned size) { snprintf(name, size, "NVIDIA H100"); return SUCCESS; }
int nvmlDeviceGetUUID(void *gpu, char *id, unsigned size) { snprintf(id, size, "GPU-%p", gpu); return SUCCESS; }
int nvmlSystemGetConfComputeState(void *state) { return NVML_NOT_SUPPORTED; }

int nvmlDeviceGetMemoryInfo(void *gpu, unsigned long long *total_free_used) {
  total_free_used[0] = total_free_used[1] = 80ULL << 30;
  total_free_used[2] = 0;
  return SUCCESS;
}
