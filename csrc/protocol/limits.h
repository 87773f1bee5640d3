// The largest group that the kernels' fields and tables can hold.
#pragma once

#include <algorithm>
#include <stdexcept>
#include <string>

#include "csrc/protocol/stamps.h"
#include "csrc/protocol/teams.h"
#include "csrc/wire/shape.h"
#include "csrc/wire/window.h"

namespace jax_ep {

inline constexpr int kMaxTopK = 255;  // Incoming::closes counts a token's rows in one byte.

inline void check_limits(const Shape& shape) {
  const auto at_most = [](const char* name, int value, int limit) {
    if (value <= limit) return;
    throw std::invalid_argument(std::string(name) + " is " + std::to_string(value) +
                                ", but the kernels take at most " + std::to_string(limit) +
                                " here. Lower it, or use backend=\"xla\".");
  };
  const int tables = (shape.shared_bytes - kStaticSharedBytes) / kPlanBytesPerExpert;
  at_most("The number of ranks", shape.num_ranks, kMaxRanks);
  at_most("`top_k`", shape.top_k, kMaxTopK);
  at_most("`num_experts`", shape.num_experts, std::min<int>(tables, Choice::kNoExpert));
  at_most("`max_tokens`", shape.max_tokens, kCountMask / shape.top_k);
  if (std::min(shape.dispatch_ring_bytes, shape.combine_ring_bytes) < kMaxSlotBytes) {
    throw std::invalid_argument("A ring needs at least " + std::to_string(kMaxSlotBytes) +
                                " bytes.");
  }
}

}  // namespace jax_ep
