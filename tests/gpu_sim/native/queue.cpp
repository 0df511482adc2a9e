#include "queue.h"

#include <cuda_runtime_api.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>

#include "devices.h"

// An event is reached once that much of the queue has finished.
struct CUevent_st {
  long position = 0;
  // Only of an event that is made for timing. The queue sets it, perhaps after the event is gone.
  std::shared_ptr<std::chrono::steady_clock::time_point> reached_at;
};
struct CUstream_st {};

namespace sim {
namespace {

std::atomic<long> queued{0}, finished{0}, host_waits{0};
// Never freed, since the thread runs until the process ends.
auto& mutex = *new std::mutex;
auto& changed = *new std::condition_variable;
auto& pending = *new std::deque<std::function<void()>>;

void work_through_queue() {
  std::unique_lock lock(mutex);
  while (true) {
    changed.wait(lock, [] { return !pending.empty(); });
    auto work = std::move(pending.front());
    pending.pop_front();
    lock.unlock();
    work();
    lock.lock();
    finished++;
    changed.notify_all();
  }
}

void wait_until(long position) {
  if (finished >= position) return;
  std::unique_lock lock(mutex);
  changed.wait(lock, [=] { return finished >= position; });
}

cudaError_t is_reached(long position) { return finished >= position ? cudaSuccess : cudaErrorNotReady; }

}  // namespace

void enqueue(std::function<void()> work) {
  std::lock_guard lock(mutex);
  if (queued++ == 0) std::thread(work_through_queue).detach();
  pending.push_back(std::move(work));
  changed.notify_all();
}

void run_in_order(std::function<void()> work) { finished < queued ? enqueue(std::move(work)) : work(); }

void synchronize() {
  host_waits++;
  wait_until(queued);
}

}  // namespace sim

extern "C" {

long sim_host_waits() { return sim::host_waits; }

// Stands for a kernel or a link that takes this long.
void sim_stall(double seconds) {
  sim::enqueue([=] { std::this_thread::sleep_for(std::chrono::duration<double>(seconds)); });
}

// An operator is computed by its caller, and so must wait its turn. A GPU would not make the host wait here.
void sim_await_turn() { sim::wait_until(sim::queued); }

cudaError_t cudaDeviceSynchronize() {
  RETURN_IF_FAILED(sim::use_device());
  sim::synchronize();
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaDeviceSynchronize(); }
cudaError_t cudaStreamQuery(cudaStream_t) { return sim::is_reached(sim::queued); }

cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  *stream = new CUstream_st;
  return sim::use_device();
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return cudaStreamCreate(stream); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) { return cudaStreamCreate(stream); }

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  *event = new CUevent_st;
  return sim::use_device();
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  RETURN_IF_FAILED(cudaEventCreate(event));
  if (!(flags & cudaEventDisableTiming)) (*event)->reached_at = std::make_shared<std::chrono::steady_clock::time_point>();
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t) {
  if (auto time = event->reached_at) sim::run_in_order([time] { *time = std::chrono::steady_clock::now(); });
  event->position = sim::queued;
  return sim::use_device();
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) { return sim::is_reached(event->position); }

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  if (!start->reached_at || !end->reached_at) return cudaErrorInvalidResourceHandle;
  RETURN_IF_FAILED(cudaEventQuery(start));
  RETURN_IF_FAILED(cudaEventQuery(end));
  *milliseconds = std::chrono::duration<float, std::milli>(*end->reached_at - *start->reached_at).count();
  return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  sim::host_waits++;
  sim::wait_until(event->position);
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return sim::start_driver();
}

}  // extern "C"
