// All that a kernel knows of its group. Passed by value, so a CUDA graph can replay it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "csrc/wire/fault.h"
#include "csrc/wire/shape.h"
#include "csrc/wire/window.h"

namespace jax_ep {

struct Link {
  // Set in `*status` once a kernel has recorded a fault.
  static constexpr uint64_t kFailed = uint64_t{1} << 63;

  Shape shape;
  WindowLayout layout;
  int rank;
  bool bulk_copies;
  uint64_t timeout_ns;
  uint64_t group;
  uint64_t* status;  // Equals `group` while it is open and sound. Outlives the windows.
  Fault* fault;      // In host memory. Outlives the windows.
  std::byte* windows[kMaxRanks];
};

}  // namespace jax_ep
