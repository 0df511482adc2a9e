// NCCL's calls. Each returns once it is queued, and reads and writes its buffers when its turn comes.
#include <cstring>

#include "communicator.h"
#include "queue.h"
#include "reductions.h"

using std::string;

namespace {

// Between ncclGroupStart and ncclGroupEnd receives are held back, so that none blocks the group's sends.
thread_local int group_depth = 0;
thread_local std::vector<std::function<void()>> held_receives;

bool is_skipping = false;

ncclResult_t start(std::function<void()> call) {
  if (is_skipping) return ncclSuccess;
  sim::enqueue([=] {
    try {
      call();
    } catch (Aborted) {
    }
  });
  return ncclSuccess;
}

string bytes(const void* buffer, size_t size) { return string(static_cast<const char*>(buffer), size); }
void store(void* buffer, const string& data) { memcpy(buffer, data.data(), data.size()); }

// Returns each rank's buffer, cut or padded to the size that this rank expects.
std::vector<string> everyones(ncclComm_t comm, const string& call, const void* buffer, size_t size) {
  auto parts = comm->exchange(call, bytes(buffer, size));
  for (string& part : parts) part.resize(size);
  return parts;
}

}  // namespace

extern "C" {

void sim_skip_collectives() { is_skipping = true; }

ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t operation,
                           ncclComm_t comm, cudaStream_t) {
  size_t size = count * sim::width_of(type);
  return start([=] { store(output, sim::reduce(everyones(comm, "all_reduce", input, size), type, operation)); });
}

ncclResult_t ncclReduce(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t operation,
                        int root, ncclComm_t comm, cudaStream_t) {
  return start([=] {
    auto parts = everyones(comm, "reduce to " + std::to_string(root), input, count * sim::width_of(type));
    if (comm->rank == root) store(output, sim::reduce(parts, type, operation));
  });
}

ncclResult_t ncclReduceScatter(const void* input, void* output, size_t count, ncclDataType_t type,
                               ncclRedOp_t operation, ncclComm_t comm, cudaStream_t) {
  size_t size = count * sim::width_of(type);
  return start([=] {
    string whole = sim::reduce(everyones(comm, "reduce_scatter", input, size * comm->size), type, operation);
    store(output, whole.substr(size * comm->rank, size));
  });
}

ncclResult_t ncclAllGather(const void* input, void* output, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t) {
  return start([=] {
    string whole;
    for (const string& part : everyones(comm, "all_gather", input, count * sim::width_of(type))) whole += part;
    store(output, whole);
  });
}

ncclResult_t ncclBroadcast(const void* input, void* output, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t) {
  return start([=] {
    const void* own = comm->rank == root ? input : output;
    store(output, everyones(comm, "broadcast from " + std::to_string(root), own, count * sim::width_of(type))[root]);
  });
}

ncclResult_t ncclBcast(void* buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}

ncclResult_t ncclSend(const void* input, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t) {
  return start([=] { comm->send(peer, bytes(input, count * sim::width_of(type))); });
}

ncclResult_t ncclRecv(void* output, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t) {
  auto receive = [=] { store(output, comm->receive(peer).substr(0, count * sim::width_of(type))); };
  if (group_depth == 0) return start(receive);
  held_receives.push_back(receive);
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  group_depth++;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (--group_depth == 0) {
    for (auto& receive : held_receives) start(receive);
    held_receives.clear();
  }
  return ncclSuccess;
}

ncclResult_t ncclAlltoAll(const void* input, void* output, size_t count, ncclDataType_t type, ncclComm_t comm,
                          cudaStream_t) {
  size_t size = count * sim::width_of(type);
  return start([=] {
    string own;
    for (const string& part : everyones(comm, "all_to_all", input, size * comm->size))
      own += part.substr(size * comm->rank, size);
    store(output, own);
  });
}

ncclResult_t ncclGather(const void* input, void* output, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                        cudaStream_t) {
  return start([=] {
    string whole;
    for (const string& part : everyones(comm, "gather to " + std::to_string(root), input, count * sim::width_of(type)))
      whole += part;
    if (comm->rank == root) store(output, whole);
  });
}

}  // extern "C"
