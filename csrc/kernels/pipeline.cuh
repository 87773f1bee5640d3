// A pipeline sums weighted rows in float32, in the order in which they are dealt to its stages.
// Stages load batches of rows, each lane one; adders split the columns, and visit the stages in
// turn. A finished sum replaces its last row in that stage's buffer, from where the stage stores
// it.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "csrc/kernels/stage.cuh"
#include "csrc/protocol/teams.h"

namespace jax_ep {

// What a stage asks of the adders: a batch of terms, with a bit for each in a mask.
struct alignas(8) Step {
  int ticket;    // For the adders' observer.
  uint8_t size;  // 0 if there is no more work.
  uint8_t has_row;
  uint8_t closes;  // Write the sum over this term, and start a new one.
};
static_assert(kMaxBatch <= 8);

// One lane's term of a batch.
struct Summand {
  float weight;
  bool has_row;
  bool closes;
  int ticket = -1;
};

// Between one stage and its adders, in shared memory.
struct Handover {
  ptx::Barrier loaded;
  ptx::Barrier posted;
  ptx::Barrier added;
  Step step;
  float weights[kMaxBatch];

  __device__ void init(int adders) {
    posted.init(1);
    added.init(adders);
  }
};

// A stage's side of the pipeline. The whole warp calls every method.
class Feeder {
 public:
  __device__ Feeder(const Stages& stages, Handover* handovers, int index, const Link& link)
      : stage(stage_buffer(index, stages.buffer_bytes()), handovers[index].loaded, link),
        stages_(stages),
        handover_(handovers[index]) {}

  // A lane's copy to or from its place in the batch, if it `takes_part`.
  template <typename Byte>
  __device__ Copy<Byte> copy(Turn turn, bool takes_part, Byte* global, int bytes) const {
    return {global, turn.place * stages_.slot_bytes, turn.is_taken() && takes_part ? bytes : 0};
  }

  __device__ void load_rows(Turn turn, bool takes_part, const Slab& slab, int row) {
    stage.load_each(copy(turn, takes_part, slab.input(row), slab.bytes));
  }

  // Hands the stage's buffer to the adders, and waits until they are done with it.
  __device__ void add(Turn turn, const Summand& own) {
    const bool taken = turn.is_taken();
    if (taken) handover_.weights[turn.place] = own.weight;
    const unsigned masks =
        __reduce_or_sync(kAllLanes, taken ? (own.has_row | own.closes << 8) << turn.place : 0);
    const Step step{__reduce_max_sync(kAllLanes, taken ? own.ticket : -1),
                    uint8_t(__popc(__ballot_sync(kAllLanes, taken))), uint8_t(masks),
                    uint8_t(masks >> 8)};
    stage.await_loads();
    stage.reclaim();
    post(step);
    handover_.added.wait(parity_);
    parity_ ^= 1;
  }

  // Every stage calls this last, with the answer of deal_batches().
  __device__ void stop(bool is_next) {
    __syncwarp();
    if (is_next) post({-1, 0, 0, 0});
  }

  Stage stage;

 private:
  __device__ void post(const Step& step) {
    if (this_lane() != 0) return;
    handover_.step = step;
    handover_.posted.arrive();
  }

  const Stages& stages_;
  Handover& handover_;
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
  Step step;
  const float* weights;
  uint4* rows;
  int columns;  // Vectors in a row.

  __device__ bool has_row(int place) const { return step.has_row >> place & 1; }
  __device__ bool closes(int place) const { return step.closes >> place & 1; }
  __device__ uint4& at(int place, int column) const { return rows[place * columns + column]; }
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
        if (column < batch.columns) visit(sums[i], column);
      }
    };
#pragma unroll 1
    for (int place = 0; place < batch.step.size; ++place) {
      const float weight = batch.weights[place];
      if (batch.has_row(place))
        for_each_vector([&](auto& sum, int column) { sum.add(batch.at(place, column), weight); });
      if (batch.closes(place))
        for_each_vector([&](auto& sum, int column) { batch.at(place, column) = sum.take(); });
    }
  }
};

// The same where it has one. It reads ahead, since a row is too little work to hide a load.
template <typename Scalar>
struct NarrowSums {
  VectorSum<Scalar> sum;

  __device__ void add(const Batch& batch, Team team) {
    const int column = team.member * kWarpSize + this_lane();
    if (column >= batch.columns) return;
    uint4 loaded[kMaxBatch];
#pragma unroll
    for (int place = 0; place < kMaxBatch; ++place)
      loaded[place] = batch.has_row(place) ? batch.at(place, column) : uint4{};
#pragma unroll
    for (int place = 0; place < kMaxBatch; ++place) {
      sum.add(loaded[place], batch.has_row(place) ? batch.weights[place] : 0);
      if (batch.closes(place)) batch.at(place, column) = sum.take();
    }
  }
};

// An adder's whole life. `observe(step)` runs once the step's rows are in shared memory.
template <typename Sums, typename Observe>
__device__ void run_adder(Sums sums, const Stages& stages, Handover* handovers, Range own,
                          Team team, Observe observe) {
  for (uint32_t parity = 0;; parity ^= 1) {
    for (int stage = own.begin; stage < own.end; ++stage) {
      Handover& handover = handovers[stage];
      handover.posted.wait(parity);
      const Step step = handover.step;
      observe(step);
      if (step.size == 0) return;

      uint4* rows = reinterpret_cast<uint4*>(stage_buffer(stage, stages.buffer_bytes()));
      sums.add({step, handover.weights, rows, stages.slot_bytes / kVectorBytes}, team);
      if (step.closes) ptx::fence_shared_proxy();  // A bulk store reads the sums next.
      __syncwarp();
      if (this_lane() == 0) handover.added.arrive();
    }
  }
}

template <typename Observe>
__device__ void run_adder(Element element, const Stages& stages, Handover* handovers, Range own,
                          Team team, Observe observe) {
  const auto run = [&]<typename Scalar>(Scalar) {
    if (stages.slot_bytes <= team.size * kWarpSize * kVectorBytes)
      return run_adder(NarrowSums<Scalar>{}, stages, handovers, own, team, observe);
    run_adder(WideSums<Scalar>{}, stages, handovers, own, team, observe);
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
