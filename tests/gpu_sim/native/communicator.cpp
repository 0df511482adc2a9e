#include "communicator.h"

#include <unistd.h>

#include <fstream>
#include <random>

#include "devices.h"
#include "queue.h"

using std::string;
using std::to_string;

string ncclComm::path(const string& name) const { return sim::folder() + "/" + id + "-" + name; }

void ncclComm::pause() const {
  if (is_aborted) throw Aborted();
  usleep(1000);
}

void ncclComm::write(const string& name, const string& data) const {
  if (is_aborted) throw Aborted();
  std::ofstream(path(name + ".part"), std::ios::binary).write(data.data(), data.size());
  rename(path(name + ".part").c_str(), path(name).c_str());
}

string ncclComm::read(const string& name) const {
  std::ifstream file;
  while (file.open(path(name), std::ios::binary | std::ios::ate), !file.is_open()) pause();
  string data(file.tellg(), 0);
  file.seekg(0).read(data.data(), data.size());
  return data;
}

// NCCL compares nothing. Different calls hang here, and one call with different sizes gives wrong data.
std::vector<string> ncclComm::exchange(const string& call, const string& data) {
  auto name = [](long number, int rank) { return to_string(number) + "-from-" + to_string(rank); };
  long number = collectives++;
  string header = call + "\n";
  write(name(number, rank), header + data);
  std::vector<string> parts;
  for (int peer = 0; peer < size; peer++) {
    string message = read(name(number, peer));
    while (message.compare(0, header.size(), header) != 0) pause();
    parts.push_back(message.substr(header.size()));
  }
  unlink(path(name(number - 1, rank)).c_str());  // all have read it, or they would not have come this far
  return parts;
}

void ncclComm::send(int peer, const string& data) {
  write(to_string(sent[peer]++) + "-from-" + to_string(rank) + "-to-" + to_string(peer), data);
}

string ncclComm::receive(int peer) {
  string name = to_string(received[peer]++) + "-from-" + to_string(peer) + "-to-" + to_string(rank);
  string data = read(name);
  unlink(path(name).c_str());
  return data;
}

namespace {

string presence_of(ncclComm_t comm, int rank) { return comm->path("present-" + to_string(rank)); }

// Collective.
ncclResult_t join(ncclComm_t* result, const string& id, int size, int rank) {
  if (sim::use_device() != cudaSuccess) return ncclUnhandledCudaError;
  ncclComm_t comm = *result = new ncclComm;
  comm->id = id;
  comm->size = size;
  comm->rank = rank;
  comm->presence = sim::lock_file(presence_of(comm, rank));
  auto hosts = comm->exchange("host", getenv("NCCL_HOSTID") ? getenv("NCCL_HOSTID") : sim::hostname());
  auto gpus = comm->exchange("gpu", sim::hostname() + to_string(sim::physical_index(sim::current_device())));
  for (int peer = 0; peer < size; peer++) {
    for (int other = 0; other < peer; other++)
      if (hosts[peer] == hosts[other] && gpus[peer] == gpus[other]) return ncclInvalidUsage;
    if (peer != rank && hosts[peer] == hosts[rank]) comm->ranks_on_node.push_back(peer);
  }
  return ncclSuccess;
}

}  // namespace

extern "C" {

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  std::random_device random;
  snprintf(id->internal, sizeof id->internal, "%x%x", random(), random());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  return join(comm, id.internal, size, rank);
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank, ncclConfig_t*) {
  return join(comm, id.internal, size, rank);
}

ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t* child, ncclConfig_t*) {
  sim::synchronize();
  auto colors = parent->exchange("color", to_string(color)), keys = parent->exchange("key", to_string(key));
  string id = parent->id + "." + to_string(parent->splits++) + "." + to_string(color);
  int size = 0, rank = 0;
  for (int peer = 0; peer < parent->size; peer++) {
    if (stoi(colors[peer]) != color) continue;
    size++;
    rank += std::pair(stoi(keys[peer]), peer) < std::pair(key, parent->rank);
  }
  *child = nullptr;
  return color == NCCL_SPLIT_NOCOLOR ? ncclSuccess : join(child, id, size, rank);
}

ncclResult_t ncclCommCount(const ncclComm_t comm, int* size) {
  *size = comm->size;
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(const ncclComm_t comm, int* rank) {
  *rank = comm->rank;
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* error) { return *error = ncclSuccess; }
const char* ncclGetLastError(ncclComm_t) { return ""; }

// Calls in flight end at once, and leave their outputs as they were.
ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (comm != nullptr && !comm->is_aborted.exchange(true)) close(comm->presence);
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t) {
  sim::synchronize();
  return ncclSuccess;
}

// NCCL's proxy thread ends only once the node's other ranks have closed their connections to it.
ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  sim::synchronize();
  ncclCommAbort(comm);
  for (int peer : comm->ranks_on_node)
    while (sim::is_locked(presence_of(comm, peer))) usleep(1000);
  return ncclSuccess;
}

}  // extern "C"
