// Where a local expert's rows lie, in both modes.
#pragma once

#include <cstdint>

namespace jax_ep {

// Padding runs from `filled` to `padded`, the tail from there to `end`.
struct alignas(16) Extent {
  int32_t begin;
  int32_t filled;
  int32_t padded;
  int32_t end;
};

}  // namespace jax_ep
