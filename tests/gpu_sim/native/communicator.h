// An NCCL communicator. Its ranks pass messages as files in the job's folder.
#pragma once
#include <nccl.h>

#include <atomic>
#include <map>
#include <string>
#include <vector>

struct Aborted {};

struct ncclComm {
  std::string id;
  int rank = 0, size = 0;
  std::vector<int> ranks_on_node;  // the others
  int presence = -1;               // a locked file, until this rank leaves or dies
  int splits = 0;
  std::atomic<bool> is_aborted{false};

  // These block until the peers have done their part, and throw Aborted after ncclCommAbort.
  // A dead peer is never noticed, as within a node.
  std::vector<std::string> exchange(const std::string& call, const std::string& data);
  void send(int peer, const std::string& data);
  std::string receive(int peer);

  std::string path(const std::string& name) const;

 private:
  std::string read(const std::string& name) const;
  void write(const std::string& name, const std::string& data) const;
  void pause() const;

  long collectives = 0;
  std::map<int, long> sent, received;
};
