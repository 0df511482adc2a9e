// Sums and the like of the ranks' buffers, in each of NCCL's types.
#pragma once
#include <nccl.h>

#include <string>
#include <vector>

namespace sim {

size_t width_of(ncclDataType_t type);
// All parts must have one size.
std::string reduce(const std::vector<std::string>& parts, ncclDataType_t type, ncclRedOp_t operation);

}  // namespace sim
