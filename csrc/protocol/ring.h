// A ring of slots. Items are numbered from 0 in each call, and item n uses slot n % num_slots.
#pragma once

#include <cstddef>

#include "csrc/wire/shape.h"

namespace jax_ep {

struct Ring {
  Divider num_slots;
  int slot_bytes;

  constexpr int slot(int item) const { return item % num_slots; }
  constexpr size_t offset(int item) const { return size_t(slot(item)) * slot_bytes; }

  // The item that must have been read before `item` is written. Negative if there is none.
  constexpr int predecessor(int item) const { return item - num_slots; }

  // The count that signals "this item is done", be it written or read.
  static constexpr int done(int item) { return item + 1; }
};

}  // namespace jax_ep
