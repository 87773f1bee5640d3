// Where a local expert's rows lie, in both modes.
#pragma once

#include <cstdint>

namespace jax_ep {

// Tokens fill the rows from `begin` to `filled`, alignment pads them up to `padded`, and the unused
// tail runs from there to `end`.
struct alignas(16) Extent {
  int32_t begin;
  int32_t filled;
  int32_t padded;
  int32_t end;
};

}  // namespace jax_ep
