// Windows for processes with one GPU each, from NVSHMEM's heap. A process joins one world, once.
// Calls marked collective must be made by every process, in the same order, with equal sizes.
#pragma once

#include <array>
#include <cstddef>
#include <string>

#include "csrc/transport/nvshmem.h"

namespace jax_ep::symmetric_heap {

// Of the device code in this module, and of the host library. No call below is safe if they differ.
using Version = std::array<int, 3>;
Version built_version();
Version loaded_version();

// Made by one process, and given to all for join().
std::string unique_id();

// Collective. Unless the result `has_heap`, every call below would crash.
nvshmem::DeviceState join(int device, const std::string& id, int pe, int num_pes, bool needs_flush);

// Collective.
std::byte* allocate(int device, size_t bytes);
void release(int device, std::byte* window);

// Where this process sees `pe`'s copy of `window`. Null if only the network reaches it.
std::byte* peer_window(std::byte* window, int pe);

}  // namespace jax_ep::symmetric_heap
