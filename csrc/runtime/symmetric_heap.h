// Windows for processes with one GPU each, from NVSHMEM's heap. A process joins one world, once.
// Calls marked collective must be made by every process, in the same order, with equal sizes.
#pragma once

#include <cstddef>
#include <string>

namespace jax_ep::symmetric_heap {

// Throws if the loaded library is older than the headers. Comes before every other call.
void check_version();

// Made by one process, and given to all for join().
std::string unique_id();

// Collective.
void join(int device, const std::string& id, int pe, int num_pes);

// Collective.
std::byte* allocate(int device, size_t bytes);
void release(int device, std::byte* window);

// Where this process sees `pe`'s copy of `window`. Null if only the network reaches it.
std::byte* peer_window(std::byte* window, int pe);

}  // namespace jax_ep::symmetric_heap
