#include "devices.h"

#include <cuda_runtime_api.h>
#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <sstream>
#include <vector>

namespace sim {
namespace {

thread_local int selected = 0;  // each new thread starts on GPU 0
std::atomic<unsigned> contexts{0};  // one bit for each visible device
std::atomic<bool> is_forked{false};

int gpus_on_node() { return atoi(getenv("SIM_GPUS")); }

std::vector<int> read_visible() {
  std::vector<int> found;
  if (const char* names = getenv("CUDA_VISIBLE_DEVICES")) {
    std::istringstream list(names);
    for (std::string name; getline(list, name, ',') && isdigit(name[0]) && stoi(name) < gpus_on_node();)
      found.push_back(stoi(name));
  } else {
    for (int index = 0; index < gpus_on_node(); index++) found.push_back(index);
  }
  pthread_atfork(nullptr, nullptr, [] { is_forked = true; });
  return found;
}

// Read once, as the driver does. Never freed, since torch calls CUDA from its static destructors.
const std::vector<int>& visible() {
  static const auto* devices = new std::vector<int>(read_visible());
  return *devices;
}

cudaError_t require_device(int device) {
  RETURN_IF_FAILED(start_driver());
  return device >= 0 && device < int(visible().size()) ? cudaSuccess : cudaErrorInvalidDevice;
}

cudaError_t open_context(int device) {
  RETURN_IF_FAILED(require_device(device));
  if (contexts >> device & 1) return cudaSuccess;
  if (getenv("SIM_EXCLUSIVE")) {
    if (lock_file(folder() + "/gpu-" + hostname() + "-" + std::to_string(visible()[device])) < 0)
      return cudaErrorDevicesUnavailable;
  }
  contexts |= 1u << device;
  return cudaSuccess;
}

struct flock whole_file() {
  struct flock range = {};
  range.l_type = F_WRLCK;
  return range;
}

}  // namespace

std::string folder() { return getenv("SIM_DIR"); }

std::string hostname() {
  char name[256] = {};
  gethostname(name, sizeof name - 1);
  return name;
}

int current_device() { return selected; }
int physical_index(int device) { return visible()[device]; }

cudaError_t start_driver() {
  if (visible().empty()) return cudaErrorNoDevice;
  return is_forked ? cudaErrorInitializationError : cudaSuccess;
}

cudaError_t use_device() { return open_context(selected); }

// POSIX locks, which a forked loader worker does not inherit.
int lock_file(const std::string& path) {
  int fd = open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  struct flock range = whole_file();
  if (fcntl(fd, F_SETLK, &range) == 0) return fd;
  close(fd);
  return -1;
}

bool is_locked(const std::string& path) {
  int fd = open(path.c_str(), O_RDWR | O_CLOEXEC);
  struct flock range = whole_file();
  bool locked = fcntl(fd, F_GETLK, &range) == 0 && range.l_type != F_UNLCK;
  close(fd);
  return locked;
}

}  // namespace sim

extern "C" {

// NVML, through which torch counts GPUs without starting the driver.
int nvmlInit() { return 0; }

int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = sim::gpus_on_node();
  return 0;
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = sim::visible().size();
  return *count ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaGetDevice(int* device) {
  *device = sim::selected;
  return sim::start_driver();
}

// Since CUDA 12 this opens a context.
cudaError_t cudaSetDevice(int device) {
  RETURN_IF_FAILED(sim::open_context(device));
  sim::selected = device;
  return cudaSuccess;
}

int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* is_active) {
  *flags = 0;
  *is_active = sim::contexts >> device & 1;
  return 0;
}

// Roughly an H100.
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* gpu, int device) {
  RETURN_IF_FAILED(sim::require_device(device));
  *gpu = {};
  strcpy(gpu->name, "Simulated GPU");
  size_t host = std::hash<std::string>()(sim::hostname());
  memcpy(gpu->uuid.bytes, &host, sizeof host);
  gpu->uuid.bytes[15] = sim::physical_index(device);
  gpu->major = 9;
  gpu->totalGlobalMem = 16L << 30;
  gpu->multiProcessorCount = 132;
  gpu->warpSize = gpu->maxBlocksPerMultiProcessor = 32;
  gpu->maxThreadsPerBlock = 1024;
  gpu->maxThreadsPerMultiProcessor = 2048;
  gpu->sharedMemPerBlock = 48 << 10;
  gpu->regsPerMultiprocessor = gpu->regsPerBlock = 64 << 10;
  for (int axis = 0; axis < 3; axis++) {
    gpu->maxGridSize[axis] = 65535;
    gpu->maxThreadsDim[axis] = 1024;
  }
  return cudaSuccess;
}

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaErrorInitializationError: return "initialization error";
    case cudaErrorDevicesUnavailable: return "CUDA-capable device(s) is/are busy or unavailable";
    case cudaErrorNoDevice: return "no CUDA-capable device is detected";
    case cudaErrorInvalidDevice: return "invalid device ordinal";
    default: return "the simulator does not model this call";
  }
}

const char* cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }

}  // extern "C"
