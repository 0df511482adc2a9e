// Which GPUs a process sees, and on which it has a context.
#pragma once
#include <driver_types.h>

#include <string>

namespace sim {

// The folder through which a job's processes share messages and locks.
std::string folder();
std::string hostname();

int current_device();
int physical_index(int device);

// Fails in a child that was forked after CUDA started.
cudaError_t start_driver();
// Opens a context on the current device, as most of CUDA's calls do.
cudaError_t use_device();

// Locks the file until the descriptor is closed or the process ends. Returns -1 if another process has it.
int lock_file(const std::string& path);
bool is_locked(const std::string& path);

}  // namespace sim

#define RETURN_IF_FAILED(call)                          \
  if (cudaError_t error = (call); error != cudaSuccess) \
  return error
