#include "reductions.h"

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <algorithm>
#include <cstdint>
#include <stdexcept>

namespace sim {
namespace {

// Calls `action` with a value of the type that is stored, and one of the type in which it is reduced.
template <class Action>
auto with_types(ncclDataType_t type, Action action) {
  switch (type) {
    case ncclInt8: return action(int8_t(), int64_t());
    case ncclUint8: return action(uint8_t(), int64_t());
    case ncclInt32: return action(int32_t(), int64_t());
    case ncclInt64: return action(int64_t(), int64_t());
    case ncclFloat16: return action(c10::Half(), float());
    case ncclBfloat16: return action(c10::BFloat16(), float());
    case ncclFloat32: return action(float(), float());
    case ncclFloat64: return action(double(), double());
    default: throw std::invalid_argument("the simulator does not model this NCCL type");
  }
}

template <class Number>
Number combine(Number left, Number right, ncclRedOp_t operation) {
  switch (operation) {
    case ncclProd: return left * right;
    case ncclMax: return std::max(left, right);
    case ncclMin: return std::min(left, right);
    default: return left + right;
  }
}

}  // namespace

size_t width_of(ncclDataType_t type) {
  return with_types(type, [](auto stored, auto) { return sizeof stored; });
}

std::string reduce(const std::vector<std::string>& parts, ncclDataType_t type, ncclRedOp_t operation) {
  return with_types(type, [&](auto stored, auto wide) {
    using Stored = decltype(stored);
    using Wide = decltype(wide);
    std::string result = parts[0];
    auto* values = reinterpret_cast<Stored*>(result.data());
    for (size_t index = 0; index < result.size() / sizeof(Stored); index++) {
      Wide value = values[index];
      for (size_t rank = 1; rank < parts.size(); rank++)
        value = combine(value, Wide(reinterpret_cast<const Stored*>(parts[rank].data())[index]), operation);
      values[index] = Stored(operation == ncclAvg ? value / Wide(parts.size()) : value);
    }
    return result;
  });
}

}  // namespace sim
