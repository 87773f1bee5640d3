// What every latency kernel is given, and how its blocks share out the work.
#pragma once

#include "csrc/protocol/latency_routes.h"
#include "csrc/transfers/common/launch.cuh"
#include "csrc/transfers/common/warp.cuh"

namespace jax_ep::latency {

__device__ inline Range even_share(int total, int part, const Divider& parts) {
  const int each = (total + parts - 1) / parts;
  return {min(part * each, total), min((part + 1) * each, total)};
}

struct Args {
  DeviceHandle handle;
  Signature signature;
  Half half;
  Receipt* receipt;
  int num_tokens;
  int num_rows;
  PlanHeader* headers;
  Outgoing* outgoing;
  Extent* extents = nullptr;
  Source* sources = nullptr;
  Incoming* incoming = nullptr;
  Divider blocks = handle.shape.latency_blocks;
  Divider top_k = handle.shape.top_k;
  Divider local_experts = handle.shape.local_experts();

  static Args of(const LaunchContext& context, Signature signature) {
    if (context.half == Half::kReceive) signature.tokens = 0;
    const SentRoutes sent(context.handle.shape, context.num_tokens);
    Args args{context.handle,
              signature,
              context.half,
              context.receipt,
              context.num_tokens,
              context.num_rows,
              sent.headers.in(context.routes),
              sent.outgoing.in(context.routes)};
    if (context.received) {
      const ReceivedRoutes received(context.handle.shape, context.num_tokens);
      args.extents = received.extents.in(context.received);
      args.sources = received.sources.in(context.received);
      args.incoming = received.incoming.in(context.received);
    }
    return args;
  }

  __device__ Range all_ranks() const { return {0, handle.shape.num_ranks}; }
  __device__ int assignments() const { return num_tokens * top_k; }
  __device__ Range assignments_of(Range tokens) const {
    return {tokens.begin * top_k, tokens.end * top_k};
  }
  __device__ int num_incoming() const { return sources[handle.shape.num_ranks - 1].incoming.end; }

  __device__ Range peers_of(int part) const {
    return even_share(handle.shape.num_ranks, part, blocks);
  }

  // The place in [T, K] of an entry of `outgoing`. Only across nodes does that differ from its own.
  __device__ int assignment_of(int index, const Outgoing& entry) const {
    return index - index % top_k + entry.position;
  }

  __device__ Range incoming_from(Range peers) const {
    return {sources[peers.begin].incoming.begin, sources[peers.end - 1].incoming.end};
  }
};

// Launches a kernel for each packed row: `launch_one(args, packed)`. Only the first has halves.
template <typename SignatureOf, typename LaunchOne>
cudaError_t enqueue_rows(const LaunchContext& context, std::span<const PackedRow> rows,
                         SignatureOf signature_of, LaunchOne launch_one) {
  const Shape& shape = context.handle.shape;
  for (const PackedRow& packed : context.half == Half::kSend ? rows.first(1) : rows) {
    if (!packed.fits(int64_t(shape.row_bytes) * shape.latency_tokens / context.num_tokens))
      return cudaErrorInvalidValue;
    Args args = Args::of(context, signature_of(packed));
    if (&packed != rows.data()) args.half = Half::kBoth, args.signature.tokens = 0;
    if (const cudaError_t error = launch_one(args, packed)) return error;
  }
  return cudaSuccess;
}

}  // namespace jax_ep::latency
