// The kernels as the host sees them. Each call only enqueues work on `stream`: it allocates nothing
// and waits for nothing. All ranks of a group must make the same calls in the same order.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <span>

#include "csrc/protocol/slabs.h"
#include "csrc/transport/link.h"
#include "csrc/wire/routes.h"

namespace jax_ep {

enum class Element { kFloat32, kFloat16, kBFloat16 };

struct PlanCall {
  const int32_t* expert_ids;  // [num_tokens][top_k]
  int capacity;
  int alignment;
  bool batched;          // Each expert has `capacity` rows of its own.
  int32_t* demand;       // [local_experts], assignments before any drop
  int32_t* counts;       // [local_experts]
  int32_t* group_sizes;  // [local_experts]
};

cudaError_t plan(cudaStream_t stream, const Link& link, const Routes& routes, const PlanCall& call);

cudaError_t dispatch(cudaStream_t stream, const Link& link, const Routes& routes,
                     std::span<const Transfer> transfers, bool zero_tail);

// `weights` is [num_tokens][top_k], or null for all ones.
cudaError_t combine(cudaStream_t stream, const Link& link, const Routes& routes,
                    const Transfer& transfer, Element element, const float* weights);

// From [num_tokens][top_k] to [num_rows], and back.
cudaError_t dispatch_weights(cudaStream_t stream, const Link& link, const Routes& routes,
                             const float* from, float* to);
cudaError_t collect_weights(cudaStream_t stream, const Link& link, const Routes& routes,
                            const float* from, float* to);

// The kernels behind the calls above, for loading them ahead of use.
const void* choose_entry();
const void* plan_entry();
const void* dispatch_entry();
const void* combine_entry();
const void* dispatch_weights_entry();
const void* collect_weights_entry();

}  // namespace jax_ep
