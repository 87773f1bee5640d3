// A pipeline sums weighted rows in float32, in the order in which they are dealt to its stages.
// Stages load batches of rows, each lane one; adders (adder.cuh) split the columns, and visit the
// stages in turn. A finished sum replaces its last row in that stage's buffer, from where the stage
// stores it.
#pragma once

#include "csrc/protocol/combine_teams.h"
#include "csrc/protocol/sum_order.h"
#include "csrc/transfers/common/stage.cuh"

namespace jax_ep::throughput {

// What a stage asks of the adders: a batch of terms.
struct alignas(8) BatchHeader {
  static constexpr int kStepBits = 4;

  int size;        // 0 if there is no more work.
  uint32_t steps;  // Each term's mask of `SumStep`, from the lowest bits.

  __device__ bool first_has(int any_of) const { return steps & any_of; }
  __device__ BatchHeader rest() const { return {size - 1, steps >> kStepBits}; }
};
static_assert(kMaxBatch * BatchHeader::kStepBits <= 32);

// What one stage shares with its adders. It lies in shared memory.
struct StageSync {
  ptx::Barrier loaded;
  ptx::Barrier posted;
  ptx::Barrier added;
  BatchHeader header;
  float weights[kMaxBatch];

  __device__ void init(int readers) {
    posted.init(1);
    added.init(readers);
  }
};

// A stage's side of the pipeline. The whole warp calls every method.
class Producer {
 public:
  __device__ Producer(const Stages& stages, StageSync* syncs, int index, bool bulk_copies)
      : stage(stage_buffer(index, stages.buffer_bytes()), syncs[index].loaded, bulk_copies),
        stages_(stages),
        sync_(syncs[index]) {}

  __device__ void load(BatchLane lane, bool is_active, const std::byte* row, int bytes) {
    stage.load_each(copy(lane, is_active, row, bytes));
  }

  // Gives the stage's buffer to the adders, until await_sums().
  __device__ void hand_over(BatchLane lane, float weight, unsigned steps) {
    const bool taken = lane.is_taken();
    if (taken) sync_.weights[lane.in_batch] = weight;
    const BatchHeader header{
        __popc(__ballot_sync(kAllLanes, taken)),
        __reduce_or_sync(kAllLanes, taken ? steps << lane.in_batch * BatchHeader::kStepBits : 0)};
    stage.await_loads();
    stage.reclaim();
    post(header);
    parity_ ^= 1;
  }

  __device__ void await_sums() { sync_.added.wait(parity_); }

  // Each lane that `is_active` stores the sum that the adders left in its row.
  __device__ void store_sums(BatchLane lane, bool is_active, std::byte* to, int bytes,
                             ptx::Reuse reuse) {
    await_sums();
    ptx::fence_shared_proxy();
    stage.store_each(copy(lane, is_active, to, bytes), reuse);
  }

  // Every stage calls this last, and says whether the next batch would have been its own.
  __device__ void stop(bool is_next) {
    __syncwarp();
    if (is_next) post({0, 0});
  }

  Stage stage;

 private:
  // A lane's copy to or from its row of the batch, if it `is_active`.
  template <typename Byte>
  __device__ Copy<Byte> copy(BatchLane lane, bool is_active, Byte* global, int bytes) const {
    return {global, lane.in_batch * stages_.slot_bytes, lane.is_taken() && is_active ? bytes : 0};
  }

  __device__ void post(const BatchHeader& header) {
    if (this_lane() != 0) return;
    sync_.header = header;
    sync_.posted.arrive();
  }

  const Stages& stages_;
  StageSync& sync_;
  uint32_t parity_ = 1;  // The barrier's parity for the latest batch.
};

// The adders' side of the pipeline. The whole warp calls `visit(sync, header, vectors)` for each
// batch, where `vectors` lie at `offset` in the stage's buffer.
template <typename Visit>
__device__ void read_batches(const Stages& stages, StageSync* syncs, Range own, int offset,
                             Visit visit) {
  // Pin these in registers, or the compiler would work them out again for every batch.
  const uint32_t first = ptx::in_register(ptx::shared_address(syncs + own.begin));
  const uint32_t last = ptx::in_register(ptx::shared_address(syncs + own.end - 1));
  const uint32_t first_buffer = ptx::in_register(
      ptx::shared_address(stage_buffer(own.begin, stages.buffer_bytes())) + offset);
  const bool leads = ptx::in_register(this_lane()) == 0;

  for (uint32_t at = first, buffer = first_buffer, parity = 0;;) {
    StageSync& sync = *ptx::at_shared<StageSync>(at);
    uint4* vectors = ptx::at_shared<uint4>(buffer);
    sync.posted.wait(parity);
    const BatchHeader header = sync.header;
    if (header.size == 0) return;

    const bool wraps = at == last;
    at = wraps ? first : at + sizeof(StageSync);
    buffer = wraps ? first_buffer : buffer + stages.buffer_bytes();
    parity ^= wraps;
    visit(sync, header, vectors);
    __syncwarp();
    if (leads) sync.added.arrive();
  }
}

}  // namespace jax_ep::throughput
