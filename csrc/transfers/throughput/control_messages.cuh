// A block's pipes to other nodes, and the messages of plan and of the weights that they carry.
#pragma once

#include "csrc/transfers/throughput/args.cuh"
#include "csrc/transport/transport.cuh"

namespace jax_ep::throughput {

__device__ inline uint64_t& calls_done(const DeviceHandle& handle, const PipeLayout& layout) {
  return *layout.calls_done.in(handle.window(), blockIdx.x);
}

// Finds the block's pipes of one kind, and the slot at which this call starts.
__device__ inline PipeMemory find_pipes(const Call& call, const PipeLayout& layout) {
  const DeviceHandle& handle = call.handle();
  const uint64_t calls = handle.shape.has_network() && call.ok() ? calls_done(handle, layout) : 0;
  return {layout.flags.in(handle.window(), blockIdx.x),
          layout.uses.in(handle.window(), blockIdx.x),
          layout.staging.in(handle.window(), blockIdx.x),
          layout.receive_buffer.in(handle.window(), blockIdx.x),
          layout.slot_bytes,
          layout.slots,
          PipeMemory::first_slot_after(calls, layout.slots)};
}

__device__ inline Pipes<Transport> pipes_of(const Call& call, const PipeMemory& memory) {
  return {Transport(call), call.shape(), call.handle().rank, call.handle().node, memory};
}

// Ends a call's use of those pipes. A barrier must lie between find_pipes() and this.
__device__ inline void advance_pipes(const DeviceHandle& handle, const PipeLayout& layout) {
  if (threadIdx.x == blockDim.x - 1 && handle.shape.has_network()) ++calls_done(handle, layout);
}

// One small message to each other node, and one from each. The whole block calls await_room(),
// swap() and one of the releases, and stops if one returns false. On one node no message is sent.
class ControlMessages {
 public:
  __device__ explicit ControlMessages(const Channel& channel)
      : channel_(channel), memory_(find_pipes(channel, channel.handle().layout.control_pipes)) {}

  __device__ bool await_room() const {
    for_each_message([&](const PipeMessage& each) { pipes().await_room(each); });
    return channel_.all_ok();
  }

  template <typename BytesFor>
  __device__ bool swap(BytesFor bytes_for) const {
    __syncthreads();
    for_each_message(
        [&](const PipeMessage& each) { pipes().post(each, bytes_for(each.node), false, [] {}); });
    for_each_message([&](const PipeMessage& each) { pipes().await_message(each); });
    return channel_.all_ok();
  }

  __device__ void release() const {
    __syncthreads();
    release(all_warps_of_block());
  }

  // One warp does Channel::handshake(kWrites), while the others release the messages.
  __device__ bool release_during_handshake() const {
    if (!channel_.all_ok()) return false;
    const Team all = all_warps_of_block();
    if (all.member == 0) channel_.handshake_for_block(Channel::kWrites);
    if (all.member > 0) release({all.member - 1, all.size - 1});
    return channel_.all_ok();
  }

  __device__ std::byte* to(int node) const { return pipes().send_buffer(node); }
  __device__ std::byte* from(int node) const { return pipes().receive_buffer(node); }

 private:
  __device__ Pipes<Transport> pipes() const { return pipes_of(channel_, memory_); }

  __device__ void release(Team team) const {
    for_each_message([&](const PipeMessage& each) { pipes().release(each, [] {}); }, team);
    advance_pipes(channel_.handle(), channel_.handle().layout.control_pipes);
  }

  template <typename Visit>
  __device__ void for_each_message(Visit visit, Team team = all_warps_of_block()) const {
    pipes().for_each_node(visit, team);
  }

  const Channel channel_;
  const PipeMemory memory_;
};

}  // namespace jax_ep::throughput
