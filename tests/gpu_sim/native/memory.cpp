// Device and pinned memory, which are both ordinary memory, and copies between them.
#include <cuda_runtime_api.h>
#include <sys/mman.h>

#include <cstring>
#include <map>
#include <mutex>

#include "devices.h"
#include "queue.h"

namespace {

struct Allocation {
  size_t size = 0;
  cudaMemoryType type = cudaMemoryTypeUnregistered;
  int device = 0;
};

auto& mutex = *new std::mutex;
auto& allocations = *new std::map<const char*, Allocation>;

cudaError_t allocate(void** address, size_t size, cudaMemoryType type) {
  RETURN_IF_FAILED(sim::use_device());
  *address = mmap(nullptr, size + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (*address == MAP_FAILED) return cudaErrorMemoryAllocation;
  std::lock_guard lock(mutex);
  allocations[static_cast<char*>(*address)] = {size + 1, type, sim::current_device()};
  return cudaSuccess;
}

Allocation allocation_of(const void* address) {
  auto byte = static_cast<const char*>(address);
  std::lock_guard lock(mutex);
  auto found = allocations.upper_bound(byte);
  if (found == allocations.begin()) return {};
  --found;
  return byte < found->first + found->second.size ? found->second : Allocation{};
}

bool is_pageable(const void* address) { return allocation_of(address).type == cudaMemoryTypeUnregistered; }

}  // namespace

extern "C" {

cudaError_t cudaMalloc(void** address, size_t size) { return allocate(address, size, cudaMemoryTypeDevice); }
cudaError_t cudaHostAlloc(void** address, size_t size, unsigned) { return allocate(address, size, cudaMemoryTypeHost); }

cudaError_t cudaFree(void* address) {
  RETURN_IF_FAILED(sim::use_device());
  if (address == nullptr) return cudaSuccess;
  sim::synchronize();
  std::lock_guard lock(mutex);
  if (auto freed = allocations.extract(static_cast<char*>(address))) munmap(address, freed.mapped().size);
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* address) { return cudaFree(address); }

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  RETURN_IF_FAILED(sim::start_driver());
  Allocation found = allocation_of(address);
  *attributes = {};
  attributes->type = found.type;
  attributes->device = found.device;
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = *total = 16L << 30;
  return sim::use_device();
}

cudaError_t cudaMemcpy(void* target, const void* source, size_t size, cudaMemcpyKind) {
  RETURN_IF_FAILED(cudaDeviceSynchronize());
  memmove(target, source, size);
  return cudaSuccess;
}

// Pageable memory is read before the call returns. Pinned memory is read when the copy's turn comes.
cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t size, cudaMemcpyKind kind, cudaStream_t) {
  RETURN_IF_FAILED(sim::use_device());
  if (is_pageable(target)) return cudaMemcpy(target, source, size, kind);
  if (is_pageable(source)) {
    std::string staged(static_cast<const char*>(source), size);
    sim::run_in_order([=, staged = std::move(staged)] { memcpy(target, staged.data(), size); });
  } else {
    sim::run_in_order([=] { memmove(target, source, size); });
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpyPeerAsync(void* target, int, const void* source, int, size_t size, cudaStream_t stream) {
  return cudaMemcpyAsync(target, source, size, cudaMemcpyDeviceToDevice, stream);
}

cudaError_t cudaMemsetAsync(void* target, int value, size_t size, cudaStream_t) {
  RETURN_IF_FAILED(sim::use_device());
  sim::run_in_order([=] { memset(target, value, size); });
  return cudaSuccess;
}

cudaError_t cudaMemset(void* target, int value, size_t size) { return cudaMemsetAsync(target, value, size, nullptr); }

}  // extern "C"
