// Every signal is a stamp: the number of a call, then a count within it. Stamps only rise, so a
// signal is never reset and one left by an earlier call never satisfies a later wait.
#pragma once

#include <cstdint>
#include <initializer_list>

#include "csrc/wire/fault.h"

namespace jax_ep {

inline constexpr int kCountBits = 24;
inline constexpr uint32_t kCountMask = (1u << kCountBits) - 1;

constexpr uint64_t stamp(uint64_t call, uint32_t count) { return call << kCountBits | count; }

constexpr uint32_t count_of(uint64_t stamp) { return stamp & kCountMask; }

// Compares by difference, so it stays right when the call number wraps.
constexpr bool reached(uint64_t seen, uint64_t wanted) { return int64_t(seen - wanted) >= 0; }

// A call's operation and a hash of its shapes. It travels as the count of the handshake.
struct Signature {
  static constexpr int kOperationBits = 3;

  uint32_t bits;
  int tokens = 0;  // For the history of calls, which omits launches that have 0 here.

  constexpr Operation operation() const { return Operation(bits & ((1u << kOperationBits) - 1)); }
};

constexpr Signature sign(Operation operation, int tokens, std::initializer_list<int64_t> sizes) {
  uint64_t hash = tokens * 0x9e3779b97f4a7c15;
  for (const int64_t size : sizes) hash = ((hash ^ hash >> 29) + size) * 0x9e3779b97f4a7c15;
  const uint32_t top = hash >> (64 - kCountBits + Signature::kOperationBits);
  return {top << Signature::kOperationBits | uint32_t(operation), tokens};
}

}  // namespace jax_ep
