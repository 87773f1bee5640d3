// The outline of every latency kernel, which the host model in tests/protocol also runs.
//
// A launch's sending is cut into one work item for each block, and so is its receiving. A block
// that will wait to receive must leave no sending to a block that has yet to get an SM. So blocks
// draw work items from a counter, on which those of receiving are numbered after those of sending.
#pragma once

#include "csrc/protocol/buffer_sets.h"
#include "csrc/wire/shape.h"

namespace jax_ep::latency {

// After this draw the counter returns to 0.
constexpr unsigned last_draw(unsigned blocks) { return 2 * blocks - 1; }

// Calls `send(work_item)` and `receive(work_item)` for the block's work items, as far as the phase
// does either. `receive` must hear from every rank, so that each block sees any fault for itself.
// Returns false if the launch has results and they are spoilt. A `Block` provides:
//
//   index(), count()           its place in the grid
//   lease(), buffers()         the launch's buffer set, with await_room() and release()
//   first_draw(), draw(turn)   the counter's next values, where `turn` counts from 1
//   is_last()                  counts the block as done, and says whether all others are
//   all_ok(), finish()         as in transport/call.cuh
template <bool kHalves, typename Block, typename Send, typename Receive>
JAX_EP_DEVICE bool run_exchange(const Block& block, Phase phase, Send send, Receive receive) {
  const bool receives = !kHalves || phase != Phase::kSend;
  int work_item = block.index();
  if (block.all_ok() && (!kHalves || (block.lease().sends && block.buffers().await_room()))) {
    if (receives) work_item = block.first_draw();
    for (int turn = 1; work_item < block.count(); ++turn) {
      send(work_item);
      if (!receives) break;
      work_item = block.draw(turn);
    }
    work_item -= block.count();
  }
  if (receives && block.all_ok()) {
    receive(work_item);
    if (kHalves && block.is_last()) block.buffers().release();
  }
  return block.finish() || !receives;
}

}  // namespace jax_ep::latency
