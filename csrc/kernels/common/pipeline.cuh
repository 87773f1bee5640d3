// A pipeline sums weighted rows in float32, in the order in which they are dealt to its stages.
// Stages load batches of rows, each lane one; adders split the columns, and visit the stages in
// turn. A finished sum replaces its last row in that stage's buffer, from where the stage stores
// it.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "csrc/kernels/common/stage.cuh"
#include "csrc/protocol/teams.h"

namespace jax_ep {

// What a stage asks of the adders: a batch of terms, with a bit for each in a mask.
struct alignas(8) BatchHeader {
  int ticket;    // For the adders' observer.
  uint8_t size;  // 0 if there is no more work.
  uint8_t has_row;
  uint8_t closes;  // Write the sum over this term, and start a new one.
};
static_assert(kMaxBatch <= 8);

// One lane's term of a batch.
struct BatchTerm {
  float weight;
  bool has_row;
  bool closes;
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
    const unsigned masks =
        __reduce_or_sync(kAllLanes, taken ? (own.has_row | own.closes << 8) << lane.in_batch : 0);
    const BatchHeader header{__reduce_max_sync(kAllLanes, taken ? own.ticket : -1),
                             uint8_t(__popc(__ballot_sync(kAllLanes, taken))), uint8_t(masks),
                             uint8_t(masks >> 8)};
    stage.await_loads();
    stage.reclaim();
    post(header);
    sync_.added.wait(parity_);
    parity_ ^= 1;
  }

  // Every stage calls this last, with the answer of deal_batches().
  __device__ void stop(bool is_next) {
    __syncwarp();
    if (is_next) post({-1, 0, 0, 0});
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

// Sixteen bytes of a row, and their running sums.
template <typename Scalar>
struct VectorSum {
  float sums[kVectorBytes / sizeof(Scalar)] = {};

  __device__ void add(uint4 bits, float weight) {
    const uint32_t words[] = {bits.x, bits.y, bits.z, bits.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (std::is_same_v<Scalar, float>) {
        sums[i] = fmaf(weight, __uint_as_float(words[i]), sums[i]);
      } else {
        const float2 pair = widen(words[i]);
        sums[2 * i] = fmaf(weight, pair.x, sums[2 * i]);
        sums[2 * i + 1] = fmaf(weight, pair.y, sums[2 * i + 1]);
      }
    }
  }

  // Rounds the sums, and starts new ones.
  __device__ uint4 take() {
    const uint4 rounded{word(0), word(1), word(2), word(3)};
    *this = {};
    return rounded;
  }

 private:
  __device__ static float2 widen(uint32_t word) {
    if constexpr (std::is_same_v<Scalar, half>) {
      return __half22float2(reinterpret_cast<const half2&>(word));
    } else {
      return {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000)};
    }
  }

  __device__ uint32_t word(int i) const {
    if constexpr (std::is_same_v<Scalar, float>) {
      return __float_as_uint(sums[i]);
    } else if constexpr (std::is_same_v<Scalar, half>) {
      const half2 pair = __floats2half2_rn(sums[2 * i], sums[2 * i + 1]);
      return reinterpret_cast<const uint32_t&>(pair);
    } else {
      const nv_bfloat162 pair = __floats2bfloat162_rn(sums[2 * i], sums[2 * i + 1]);
      return reinterpret_cast<const uint32_t&>(pair);
    }
  }
};

// A batch in a stage's buffer, as one adder sees it.
struct Batch {
  BatchHeader header;
  const float* weights;
  uint4* rows;
  int vectors;  // Vectors in a row.

  __device__ bool has_row(int in_batch) const { return header.has_row >> in_batch & 1; }
  __device__ bool closes(int in_batch) const { return header.closes >> in_batch & 1; }
  __device__ uint4& at(int in_batch, int column) const { return rows[in_batch * vectors + column]; }
};

// A lane's sums where it has several vectors of each row.
template <typename Scalar>
struct WideSums {
  VectorSum<Scalar> sums[kVectorsPerAdderLane];

  __device__ void add(const Batch& batch, Team team) {
    const auto for_each_vector = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < kVectorsPerAdderLane; ++i) {
        const int column = (i * team.size + team.member) * kWarpSize + this_lane();
        if (column < batch.vectors) visit(sums[i], column);
      }
    };
#pragma unroll 1
    for (int in_batch = 0; in_batch < batch.header.size; ++in_batch) {
      const float weight = batch.weights[in_batch];
      if (batch.has_row(in_batch))
        for_each_vector(
            [&](auto& sum, int column) { sum.add(batch.at(in_batch, column), weight); });
      if (batch.closes(in_batch))
        for_each_vector([&](auto& sum, int column) { batch.at(in_batch, column) = sum.take(); });
    }
  }
};

// The same where it has one. It reads ahead, since a row is too little work to hide a load.
template <typename Scalar>
struct NarrowSums {
  VectorSum<Scalar> sum;

  __device__ void add(const Batch& batch, Team team) {
    const int column = team.member * kWarpSize + this_lane();
    if (column >= batch.vectors) return;
    uint4 loaded[kMaxBatch];
#pragma unroll
    for (int in_batch = 0; in_batch < kMaxBatch; ++in_batch)
      loaded[in_batch] = batch.has_row(in_batch) ? batch.at(in_batch, column) : uint4{};
#pragma unroll
    for (int in_batch = 0; in_batch < kMaxBatch; ++in_batch) {
      sum.add(loaded[in_batch], batch.has_row(in_batch) ? batch.weights[in_batch] : 0);
      if (batch.closes(in_batch)) batch.at(in_batch, column) = sum.take();
    }
  }
};

// An adder's whole life. `observe(step)` runs once the step's rows are in shared memory.
template <typename Sums, typename Observe>
__device__ void run_adder(Sums sums, const Stages& stages, StageSync* syncs, Range own, Team team,
                          Observe observe) {
  for (uint32_t parity = 0;; parity ^= 1) {
    for (int stage = own.begin; stage < own.end; ++stage) {
      StageSync& sync = syncs[stage];
      sync.posted.wait(parity);
      const BatchHeader header = sync.header;
      observe(header);
      if (header.size == 0) return;

      uint4* rows = reinterpret_cast<uint4*>(stage_buffer(stage, stages.buffer_bytes()));
      sums.add({header, sync.weights, rows, stages.slot_bytes / kVectorBytes}, team);
      if (header.closes) ptx::fence_shared_proxy();  // A bulk store reads the sums next.
      __syncwarp();
      if (this_lane() == 0) sync.added.arrive();
    }
  }
}

template <typename Observe>
__device__ void run_adder(Element element, const Stages& stages, StageSync* syncs, Range own,
                          Team team, Observe observe) {
  const auto run = [&]<typename Scalar>(Scalar) {
    if (stages.slot_bytes <= team.size * kWarpSize * kVectorBytes)
      return run_adder(NarrowSums<Scalar>{}, stages, syncs, own, team, observe);
    run_adder(WideSums<Scalar>{}, stages, syncs, own, team, observe);
  };
  switch (element) {
    case Element::kFloat32:
      return run(float{});
    case Element::kFloat16:
      return run(half{});
    case Element::kBFloat16:
      return run(nv_bfloat16{});
  }
}

}  // namespace jax_ep
