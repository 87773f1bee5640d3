// A pipeline sums weighted rows in float32, in the order in which they are dealt to its stages.
// Stages load batches of rows, each lane one; adders split the columns, and visit the stages in
// turn. A finished sum replaces its last row in that stage's buffer, from where the stage stores
// it.
#pragma once

#include "csrc/kernels/common/stage.cuh"
#include "csrc/kernels/common/vector_sum.cuh"
#include "csrc/protocol/combine_teams.h"
#include "csrc/protocol/sum_order.h"

namespace jax_ep::throughput {

// What a stage asks of the adders: a batch of terms, with a bit for each in a mask.
struct alignas(8) BatchHeader {
  int ticket : 26;    // For the adders' observer.
  unsigned size : 6;  // 0 if there is no more work.
  uint32_t masks;     // A byte for each `SumStep`, and then one for the terms that have a row.

  static constexpr int kHasRow = 2 * kCloses;

  // Spreads four bits over the four bytes.
  __device__ static uint32_t masks_of(int flags) { return flags * 0x00204081u & 0x01010101u; }
  __device__ bool has(int flag, int in_batch) const { return masks & masks_of(flag) << in_batch; }
  __device__ bool has_any(int flags) const { return masks & masks_of(flags) * 0xff; }
};
static_assert(kMaxBatch <= 8);

// One lane's term of a batch.
struct BatchTerm {
  float weight;
  bool has_row;
  int steps;  // A mask of `SumStep`.
  int ticket = -1;
};

// Between one stage and its adders, in shared memory.
struct StageSync {
  ptx::Barrier loaded;
  ptx::Barrier posted;
  ptx::Barrier added;
  BatchHeader header;
  float weights[kMaxBatch];

  __device__ void init(int adders) {
    posted.init(1);
    added.init(adders);
  }
};

// A stage's side of the pipeline. The whole warp calls every method.
class Producer {
 public:
  __device__ Producer(const Stages& stages, StageSync* syncs, int index, const DeviceHandle& handle)
      : stage(stage_buffer(index, stages.buffer_bytes()), syncs[index].loaded, handle),
        stages_(stages),
        sync_(syncs[index]) {}

  // A lane's copy to or from its row of the batch, if it `takes_part`.
  template <typename Byte>
  __device__ Copy<Byte> copy(BatchLane lane, bool takes_part, Byte* global, int bytes) const {
    return {global, lane.in_batch * stages_.slot_bytes, lane.is_taken() && takes_part ? bytes : 0};
  }

  __device__ void load_rows(BatchLane lane, bool takes_part, const Columns& columns, int row) {
    stage.load_each(copy(lane, takes_part, columns.input(row), columns.bytes));
  }

  // Hands the stage's buffer to the adders, and waits until they are done with it.
  __device__ void add(BatchLane lane, const BatchTerm& own) {
    const bool taken = lane.is_taken();
    if (taken) sync_.weights[lane.in_batch] = own.weight;
    const unsigned masks = BatchHeader::masks_of(own.steps | own.has_row * BatchHeader::kHasRow);
    const BatchHeader header{__reduce_max_sync(kAllLanes, taken ? own.ticket : -1),
                             unsigned(__popc(__ballot_sync(kAllLanes, taken))),
                             __reduce_or_sync(kAllLanes, taken ? masks << lane.in_batch : 0)};
    stage.await_loads();
    stage.reclaim();
    post(header);
    sync_.added.wait(parity_);
    parity_ ^= 1;
  }

  // Every stage calls this last, and says whether the next batch would have been its own.
  __device__ void stop(bool is_next) {
    __syncwarp();
    if (is_next) post({-1, 0, 0});
  }

  Stage stage;

 private:
  __device__ void post(const BatchHeader& header) {
    if (this_lane() != 0) return;
    sync_.header = header;
    sync_.posted.arrive();
  }

  const Stages& stages_;
  StageSync& sync_;
  uint32_t parity_ = 0;
};

// A batch in a stage's buffer, as one lane of an adder sees it. Its vectors of a row lie a warp
// apart.
struct Batch {
  BatchHeader header;
  const float* weights;
  std::byte* first;  // Its first vector of the first row.
  int slot_bytes;
  int vectors;  // That it has of each row.

  __device__ bool has_row(int in_batch) const { return header.has(BatchHeader::kHasRow, in_batch); }
  __device__ bool has(SumStep step, int in_batch) const { return header.has(step, in_batch); }
  __device__ uint4& at(int in_batch, int vector) const {
    return reinterpret_cast<uint4*>(first + in_batch * slot_bytes)[vector * kWarpSize];
  }
};

// A lane's sums where it has several vectors of each row.
template <typename Scalar>
struct WideSums {
  VectorSum<Scalar> sums[kVectorsPerAdderLane];
  uint4* stash;  // As many vectors. Neither registers nor shared memory have room for them.

  __device__ void add(const Batch& batch) {
    const auto for_each_vector = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < kVectorsPerAdderLane; ++i) {
        if (i < batch.vectors) visit(i);
      }
    };
#pragma unroll 1
    for (int in_batch = 0; in_batch < batch.header.size; ++in_batch) {
      const float weight = batch.weights[in_batch];
      if (batch.has_row(in_batch))
        for_each_vector([&](int i) { sums[i].add(batch.at(in_batch, i), weight); });
      if (batch.has(kRecalls, in_batch)) for_each_vector([&](int i) { sums[i].add(stash[i], 1); });
      if (batch.has(kStashes, in_batch)) for_each_vector([&](int i) { stash[i] = sums[i].take(); });
      if (batch.has(kCloses, in_batch))
        for_each_vector([&](int i) { batch.at(in_batch, i) = sums[i].take(); });
    }
  }
};

// The same where it has one. It reads ahead, since a row is too little work to hide a load.
template <typename Scalar>
struct NarrowSums {
  VectorSum<Scalar> sum;
  uint4 stash;

  __device__ void add(const Batch& batch) {
    if (batch.vectors <= 0) return;
    uint4 loaded[kMaxBatch];
#pragma unroll
    for (int in_batch = 0; in_batch < kMaxBatch; ++in_batch)
      loaded[in_batch] = batch.has_row(in_batch) ? batch.at(in_batch, 0) : uint4{};
#pragma unroll
    for (int in_batch = 0; in_batch < kMaxBatch; ++in_batch) {
      if (in_batch == batch.header.size) break;
      sum.add(loaded[in_batch], batch.has_row(in_batch) ? batch.weights[in_batch] : 0);
      if (!batch.header.has(kRecalls | kStashes | kCloses, in_batch)) continue;
      if (batch.has(kRecalls, in_batch)) sum.add(stash, 1);
      if (!batch.header.has(kStashes | kCloses, in_batch)) continue;
      const uint4 rounded = sum.take();
      if (batch.has(kStashes, in_batch)) stash = rounded;
      if (batch.has(kCloses, in_batch)) batch.at(in_batch, 0) = rounded;
    }
  }
};

// An adder's whole life. `observe(step)` runs once the step's rows are in shared memory.
template <typename Observe>
__device__ void run_adder(Element element, const Stages& stages, StageSync* syncs, Range own,
                          Team team, Observe observe) {
  const int strips = ceil_div(stages.slot_bytes, team.size * kStripBytes);
  const int offset = team.member * strips * kStripBytes + this_lane() * kVectorBytes;
  const int vectors = min(strips, ceil_div(max(stages.slot_bytes - offset, 0), kStripBytes));

  const auto run = [&](auto sums) {
    for (uint32_t parity = 0;; parity ^= 1) {
      for (int stage = own.begin; stage < own.end; ++stage) {
        StageSync& sync = syncs[stage];
        sync.posted.wait(parity);
        const BatchHeader header = sync.header;
        observe(header);
        if (header.size == 0) return;

        sums.add({header, sync.weights, stage_buffer(stage, stages.buffer_bytes()) + offset,
                  stages.slot_bytes, vectors});
        if (header.has_any(kCloses))
          ptx::fence_shared_proxy();  // A bulk store reads the sums next.
        __syncwarp();
        if (this_lane() == 0) sync.added.arrive();
      }
    }
  };
  with_scalar(element, [&]<typename Scalar>(Scalar) {
    if (strips == 1) return run(NarrowSums<Scalar>{});
    uint4 stash[kVectorsPerAdderLane];
    run(WideSums<Scalar>{{}, ptx::in_local_memory(stash)});
  });
}

}  // namespace jax_ep::throughput
