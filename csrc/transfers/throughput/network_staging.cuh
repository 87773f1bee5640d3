// Moves rows between nodes. Only a few warps talk to the network, and the stages hear from them
// through shared memory. That keeps the stages' loops short enough for the instruction cache.
#pragma once

#include "csrc/transfers/throughput/control_messages.cuh"

namespace jax_ep::throughput {

// How far each warp has come through the schedule. In shared memory.
class Progress {
 public:
  // The whole block takes part, before a barrier.
  __device__ void reset() {
    for_each_by_threads({0, kMaxWarps}, [&](int i) { steps_[i] = 0; });
  }

  // Reports that this warp's loads from messages, and stores to them, have landed for all earlier
  // steps.
  __device__ void begin(int step) {
    __syncwarp();
    // Pairs with the acquire in await(). Block scope.
    if (this_lane() == 0)
      BlockAtomic<int>(steps_[threadIdx.x / kWarpSize]).store(step, cuda::memory_order_release);
  }

  // Waits until the `warps` are past `step`. Their own waits have deadlines.
  __device__ void await(Range warps, int step) {
    const int warp = min(warps.begin + this_lane(), warps.end - 1);
    while (__any_sync(kAllLanes,
                      BlockAtomic<int>(steps_[warp]).load(cuda::memory_order_acquire) <= step)) {
      __nanosleep(128);
    }
  }

 private:
  int steps_[kMaxWarps];
};

// A block's messages of rows. The whole warp calls every method.
class NetworkStaging {
 public:
  // In shared memory.
  struct Memory {
    PipeMemory rows;
    PipeMemory control;
    bool greets;
  };

  // A call `needs_greeting` if it sends no other control message. Its first block then runs
  // Pipes::greet(). A barrier must follow.
  __device__ static void prepare(const Call& call, Memory& memory, bool needs_greeting) {
    const WindowLayout& layout = call.handle().layout;
    if (threadIdx.x == 0) memory.rows = find_pipes(call, layout.row_pipes);
    if (threadIdx.x == kWarpSize && (memory.greets = needs_greeting && blockIdx.x == 0))
      memory.control = find_pipes(call, layout.control_pipes);
  }

  __device__ static void finish(const DeviceHandle& handle, const Memory& memory) {
    advance_pipes(handle, handle.layout.row_pipes);
    if (memory.greets) advance_pipes(handle, handle.layout.control_pipes);
  }

  // The block's last network_warps() serve the pipes.
  __device__ NetworkStaging(const Args& args, const Channel& channel, Progress& progress,
                            const Memory& memory, int row_bytes, Order order)
      : args_(args),
        channel_(channel),
        pipes_(pipes_of(channel, memory.rows)),
        memory_(memory),
        progress_(progress),
        row_bytes_(row_bytes),
        order_(order) {}

  // Waits until the rows of the step's items have arrived, and returns where this one lies.
  __device__ const std::byte* arrived(int step, int node, int pipe_row) const {
    await(kMessageWatcher, time_of(step, order_));
    return pipes_.receive_buffer(node, PipeRow::place(pipe_row, order_), row_bytes_);
  }

  // Waits until the step's rows may be written, and returns where this one goes. After a fault it
  // returns null, since the network may yet read the slot.
  __device__ std::byte* leaving(int step, int node, int pipe_row) const {
    await(kRoomWatcher, time_of(step, order_));
    if (!__all_sync(kAllLanes, channel_.ok())) return nullptr;
    return pipes_.send_buffer(node, PipeRow::place(pipe_row, order_), row_bytes_);
  }

  __device__ bool is_served_by(int warp) const { return warp >= first_warp(); }

  // Runs a warp that serves the pipes. The `stages` fill and empty the messages, and report the
  // time_of() their step as their progress.
  __device__ void serve(Range stages, int warp) const {
    const int member = warp - first_warp() - kFirstPoster;
    const Team team = member < 0 ? Team{} : Team{member, args_.network_warps - kFirstPoster};
    const auto job = PipeWarp(kFirstPoster + min(member, 0));
    const ServingWarp serving{*this, stages};
    if (job == kAcknowledger && memory_.greets) pipes_of(channel_, memory_.control).greet(serving);
    pipes_.serve(job, team,
                 {args_.schedule(), args_.own_visits(), args_.relayed_visits(), order_, row_bytes_},
                 serving);
    progress_.begin(kEndOfTime);
  }

 private:
  // The warp that Pipes::serve() needs.
  struct ServingWarp {
    const NetworkStaging& staging;
    Range stages;

    template <typename Visit>
    __device__ void deal(const MessageList& messages, Team team, Visit visit) const {
      jax_ep::deal(
          messages, {0, messages.size()}, team, [](const PipeMessage& each) { return each.exists; },
          [&](const PipeMessage& each, int) { visit(each); });
    }
    __device__ void begin(int time) const { staging.progress_.begin(time); }
    __device__ void await_handshake() const { staging.channel_.await_handshake(); }
    __device__ void await_watcher(PipeWarp watcher, int time) const {
      staging.await(watcher, time);
    }
    __device__ void await_stages(int time) const { staging.progress_.await(stages, time); }
  };

  __device__ int first_warp() const { return blockDim.x / kWarpSize - args_.network_warps; }

  __device__ void await(PipeWarp watcher, int time) const {
    progress_.await({first_warp() + watcher, first_warp() + watcher + 1}, time);
  }

  const Args& args_;
  const Channel channel_;
  const Pipes<Transport> pipes_;
  const Memory& memory_;
  Progress& progress_;
  const int row_bytes_;
  const Order order_;
};

}  // namespace jax_ep::throughput
