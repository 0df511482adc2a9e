// Calls with nothing to model. No CUDA header here, so that each may ignore its arguments.
#include <dlfcn.h>

#define SUCCEEDS(name) \
  int name() { return 0; }
#define ANSWERS(name, value) \
  int name(int* answer) {    \
    *answer = value;         \
    return 0;                \
  }
#define NCCL_REFUSES(name) \
  int name() { return 5; }  // ncclInvalidUsage

extern "C" {

// Kernels are never run: site/operators.py computes their results.
SUCCEEDS(__cudaGetKernel)
SUCCEEDS(__cudaLaunchKernel)
SUCCEEDS(__cudaPopCallConfiguration)
SUCCEEDS(__cudaPushCallConfiguration)
SUCCEEDS(__cudaRegisterFatBinaryEnd)
SUCCEEDS(__cudaRegisterFunction)
SUCCEEDS(__cudaRegisterVar)
SUCCEEDS(__cudaUnregisterFatBinary)
SUCCEEDS(cudaLaunchKernel)
SUCCEEDS(cudaLaunchKernelExC)

void** __cudaRegisterFatBinary() {
  static void* handle;
  return &handle;
}

// Errors are returned by the call that meets them, and with one queue no stream needs to wait for another.
SUCCEEDS(cudaGetLastError)
SUCCEEDS(cudaPeekAtLastError)
SUCCEEDS(cudaStreamDestroy)
SUCCEEDS(cudaStreamWaitEvent)
SUCCEEDS(cudaThreadExchangeStreamCaptureMode)

ANSWERS(cudaDeviceCanAccessPeer, 0)
ANSWERS(cudaDeviceGetAttribute, 0)
ANSWERS(cudaDriverGetVersion, 13000)
ANSWERS(cudaRuntimeGetVersion, 13000)
ANSWERS(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, 1)

int cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -3;
  return 0;
}

int cudaStreamGetPriority(void*, int* priority) { return *priority = 0; }
int cudaStreamIsCapturing(void*, int* status) { return *status = 0; }
int cudaStreamGetCaptureInfo(void*, int* status) { return *status = 0; }
int cudaStreamGetCaptureInfo_v2(void*, int* status) { return *status = 0; }

int cuCtxGetCurrent(void** context) {
  static int any;
  *context = &any;
  return 0;
}

static int not_supported() { return 801; }

// torch looks up a fixed list of the driver's functions, whether or not it will call them.
int cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long, int* status) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (*function == nullptr) *function = reinterpret_cast<void*>(not_supported);
  if (status != nullptr) *status = 0;
  return 0;
}

int cudaGetDriverEntryPoint(const char* name, void** function, unsigned long long flags, int* status) {
  return cudaGetDriverEntryPointByVersion(name, function, 0, flags, status);
}

// Left to the real NCCL, these would crash on a simulated communicator.
SUCCEEDS(ncclCommDeregister)
SUCCEEDS(ncclCommRegister)
NCCL_REFUSES(ncclCommGrow)
NCCL_REFUSES(ncclCommInitAll)
NCCL_REFUSES(ncclCommShrink)
NCCL_REFUSES(ncclCommWindowRegister)
NCCL_REFUSES(ncclRedOpCreatePreMulSum)

}  // extern "C"
