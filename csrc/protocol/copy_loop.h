// The loop that copies experts between the ranks of a node. The kernel and the host model in
// tests/protocol both run it.
//
// A call is a list of steps, in each of which a rank sends one expert, receives one, or is idle. An
// expert is cut into chunks, which are dealt to all warps of the grid, one lap after another. A
// warp talks only to the same warp of its peer, through two slots of the sender's ring. Every wait
// is for the same lap of a step or for an earlier one, so none deadlocks.
#pragma once

#include "csrc/protocol/ring.h"
#include "csrc/wire/fault.h"

namespace jax_ep::throughput {

inline constexpr int kCopySlotsPerWarp = 2;

// One rank's part in a step, as jax_ep/_lending/copies.py writes it.
struct CopyStep {
  int32_t direction;  // 1 to send, -1 to receive, and 0 if the rank is idle.
  int32_t peer;       // A rank of this node.
  int32_t expert;     // In the array that is sent from, or received into.
};

// `laps` is how many chunks of an expert this warp has, and `most_laps` how many any warp has. A
// `Channel` is as in transport/channel.cuh. A `Warp` provides:
//
//   index(), lane()            its number in the block, and the calling thread's in it
//   ok()                       joins its lanes, and is false for all of them after a fault
//   send(expert, lap, slot)    copies a chunk into a slot, and returns once that has landed
//   receive(expert, lap, slot) copies or adds a slot into a chunk, and returns once it is read
template <typename Channel, typename Warp>
JAX_EP_DEVICE void copy_experts(const Channel& channel, const Ring& ring, const CopyStep* steps,
                                int num_steps, int laps, int most_laps, const Warp& warp) {
  struct Reader {
    int peer = 0;
    int count = 0;  // 0 until the slot has been used.
  } even, odd;
  const bool leads = warp.lane() == 0;

  for (int number = 0; number < num_steps; ++number) {
    const auto [direction, rank, expert] = steps[number];
    const int peer = rank % channel.peers();
    for (int lap = 0; direction != 0 && lap < laps; ++lap) {
      const int slot = warp.index() * kCopySlotsPerWarp + lap % 2;
      const int count = Ring::done(number * most_laps + lap);
      if (direction < 0) {
        if (leads) channel.wait(channel.from(peer).ready[slot], count, peer, WaitKind::kRow);
        if (!warp.ok()) return;  // The peer may be gone, and its window with it.
        warp.receive(expert, lap, channel.ring(peer) + ring.offset(slot));
        if (leads) channel.credit(channel.to(peer).freed[slot], count);
        continue;
      }
      const Reader last = lap % 2 ? odd : even;
      if (leads && last.count > 0) {
        channel.wait(channel.from(last.peer).freed[slot], last.count, last.peer,
                     WaitKind::kFreeSlot);
      }
      if (!warp.ok()) return;  // A late peer may yet read the slot.
      warp.send(expert, lap, channel.ring(channel.local_rank()) + ring.offset(slot));
      if (leads) channel.signal(channel.to(peer).ready[slot], count);
      if (lap % 2 == 0) even = {peer, count};
      if (lap % 2 == 1) odd = {peer, count};
    }
  }
}

}  // namespace jax_ep::throughput
