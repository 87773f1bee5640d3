// Rows between nodes. Only a few warps talk to the network, and the stages hear from them through
// shared memory. That keeps the stages' loops short enough for the instruction cache.
#pragma once

#include <climits>

#include "csrc/kernels/throughput/relay.cuh"

namespace jax_ep::throughput {

// How far each warp has come through the schedule. In shared memory.
class Progress {
 public:
  static constexpr int kDone = INT_MAX;

  // The whole block takes part, before a barrier.
  __device__ void reset() {
    for_each_by_threads({0, kMaxWarps}, [&](int i) { steps_[i] = 0; });
  }

  // This warp's loads and stores for all earlier steps have landed.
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

// What a call sends and receives.
struct NetworkRows {
  const RoundTokens* by_round;  // Of the rows that this rank sends: leaving(0) or arriving(0).
  Range writers;                // The warps that fill messages. They write round r in step r.
  Range readers;                // The warps that empty them,
  int read_lag;                 // in step r + read_lag.
};

// A block's messages of rows. The whole warp calls every method.
class NetworkStaging {
 public:
  // Fills `memory`, which is shared. A barrier must follow.
  __device__ static void prepare(const Call& call, PipeMemory& memory) {
    if (threadIdx.x == 0 && call.ok())
      memory = find_pipes(call.handle(), call.handle().layout.row_pipes);
  }

  // The network_warps() are the block's last.
  __device__ NetworkStaging(const Args& args, const Channel& channel, Progress& progress,
                            const PipeMemory& memory, int row_bytes)
      : args_(args),
        channel_(channel),
        pipes_(pipes_of(channel, memory)),
        progress_(progress),
        row_bytes_(row_bytes) {}

  // Waits until the row at `message_row` in a message has arrived.
  __device__ const std::byte* arrived(int round, int node, int message_row) const {
    await(kMessageWatcher, round);
    return pipes_.receive_buffer(round, node) + message_row * row_bytes_;
  }

  // Waits until it may be written. Null after a fault, since the network may yet read the slot.
  __device__ std::byte* leaving(int round, int node, int message_row) const {
    await(kRoomWatcher, round);
    if (!__all_sync(kAllLanes, channel_.ok())) return nullptr;
    return pipes_.send_buffer(round, node) + message_row * row_bytes_;
  }

  __device__ bool is_served_by(int warp) const { return warp >= first_warp(); }

  // The whole life of such a warp.
  __device__ void serve(const NetworkRows& rows, int warp) const {
    const Shape& shape = args_.handle.shape;
    const int rounds = args_.schedule().rounds(), job = warp - first_warp();
    const auto tell = [&](int done) { progress_.begin(done); };
    channel_.await_handshake();
    if (job == kRoomWatcher) return pipes_.watch_room(rounds, tell);
    if (job == kMessageWatcher) return pipes_.watch_messages(rounds, tell);
    if (job == kAcknowledger) {
      return pipes_.acknowledge_rows(rounds, [&](int round) {
        await(kMessageWatcher, round);
        progress_.await(rows.readers, round + rows.read_lag);
      });
    }
    pipes_.send_rows(rounds, {job - kFirstPoster, posters(shape)}, [&](int round, int node) {
      const int count = __popc(rows.by_round[round * shape.num_nodes() + node].tokens);
      await(kRoomWatcher, round);
      progress_.await(rows.writers, round);
      return size_t(count) * row_bytes_;
    });
  }

 private:
  __device__ int first_warp() const { return blockDim.x / kWarpSize - args_.network_warps; }

  __device__ void await(PipeWarp watcher, int round) const {
    progress_.await({first_warp() + watcher, first_warp() + watcher + 1}, round);
  }

  const Args& args_;
  const Channel channel_;
  const Pipes<Transport> pipes_;
  Progress& progress_;
  const int row_bytes_;
};

}  // namespace jax_ep::throughput
