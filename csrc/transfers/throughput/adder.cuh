// A pipeline's adders. Each takes every row in turn, so the time from one row to the next bounds
// what an SM can sum, and every branch and spill in this loop counts. So does the loop's length: a
// block's roles all run at once, and their loops only just fit in the instruction cache.
#pragma once

#include "csrc/transfers/common/vector_sum.cuh"
#include "csrc/transfers/throughput/pipeline.cuh"

namespace jax_ep::throughput {

// One lane's vectors of a row in shared memory. They lie a warp apart.
struct Strips {
  uint4* first;

  __device__ uint4& operator[](int strip) const { return first[strip * kWarpSize]; }
};

// The terms that remain of a batch, as one lane of an adder sees them.
struct Terms {
  BatchHeader header;
  const float* weight;
  uint4* row;  // The lane's first vector of the first term.
  int row_vectors;

  __device__ bool has(int steps) const { return header.first_has(steps); }
  __device__ uint4& at(int strip) const { return Strips{row}[strip]; }
  __device__ bool is_empty() const { return header.size == 0; }
  __device__ Terms rest() const {
    return {header.rest(), weight + 1, row + row_vectors, row_vectors};
  }
};

// A lane's sums, where it has several vectors of each row. Without `kNest`, no term stashes or
// recalls, and every sum is partial. Without `kBatches`, stages_for() must give batches of one row.
template <typename Scalar, bool kNest, int kStrips, bool kBatches = true>
struct WideSums {
  VectorSum<Scalar> sums[kStrips];
  std::conditional_t<stashes_in_slot(kStrips), Strips, uint4[kStrips]> stash;

  __device__ void add(Terms terms) {
#pragma unroll 1
    do add_first(terms);
    while (kBatches && !(terms = terms.rest()).is_empty());
  }

 private:
  template <typename Visit>
  __device__ static void for_each_strip(Visit visit) {
#pragma unroll
    for (int i = 0; i < kStrips; ++i) visit(i);
  }

  __device__ void add_first(const Terms& terms) {
    const float weight = *terms.weight;
    for_each_strip([&](int i) { sums[i].add(terms.at(i), weight); });
    if (!kNest) {
      if (terms.has(kCloses)) for_each_strip([&](int i) { terms.at(i) = sums[i].take_partial(); });
      return;
    }
    if (!terms.has(kRecalls | kStashes | kCloses)) return;
    if (terms.has(kRecalls)) for_each_strip([&](int i) { sums[i].add(stash[i], 1); });
    if (terms.has(kStashes)) for_each_strip([&](int i) { stash[i] = sums[i].take_partial(); });
    if (terms.has(kCloses)) for_each_strip([&](int i) { terms.at(i) = sums[i].take(); });
  }
};

// A lane's sums, where it has one vector of each row. It reads ahead, since one vector is too
// little work to hide a load.
template <typename Scalar>
struct NarrowSums {
  VectorSum<Scalar> sum;
  uint4 stash;

  __device__ void add(Terms rest) {
    uint4 next = rest.at(0);
    float next_weight = *rest.weight;
#pragma unroll 1
    do {
      const Terms terms = std::exchange(rest, rest.rest());
      const uint4 row = next;
      const float weight = next_weight;
      if (!rest.is_empty()) next = rest.at(0), next_weight = *rest.weight;
      sum.add(row, weight);
      if (terms.has(kRecalls)) sum.add(stash, 1);
      if (!terms.has(kStashes | kCloses)) continue;
      const uint4 rounded = sum.take();
      if (terms.has(kStashes)) stash = rounded;
      if (terms.has(kCloses)) terms.at(0) = rounded;
    } while (!rest.is_empty());
  }
};

// Adds the batches of the `own` stages until they stop.
template <bool kNetwork>
__device__ void run_adder(Element element, const Stages& stages, StageSync* syncs, Range own,
                          int member, bool nests) {
  const int offset = member * stages.strips * kStripBytes + this_lane() * kVectorBytes;
  const auto run = [&](auto sums) {
    read_batches(
        stages, syncs, own, offset, [&](const StageSync& sync, BatchHeader header, uint4* first) {
          sums.add({header, sync.weights, first, int(unsigned(stages.slot_bytes) / kVectorBytes)});
        });
  };
  with_scalar(element, [&]<typename Scalar>(Scalar) {
    if (stages.strips == 1) return run(NarrowSums<Scalar>{});
    if (stages.strips == 2) return run(WideSums<Scalar, true, 2>{});
    if (!nests) return run(WideSums<Scalar, false, kMaxStrips, kNetwork>{});
    const std::byte* slot = stage_buffer(stages.count, stages.buffer_bytes());
    const Strips stash{ptx::at_shared<uint4>(ptx::in_register(ptx::shared_address(slot) + offset))};
    run(WideSums<Scalar, true, kMaxStrips, kNetwork>{{}, stash});
  });
}

}  // namespace jax_ep::throughput
