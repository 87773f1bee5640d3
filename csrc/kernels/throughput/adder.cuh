// A pipeline's adders. Each takes every row in turn, so the time from one row to the next bounds
// what an SM can sum, and every branch and spill in this loop counts. So does its length: a block's
// roles all run at once, and their loops only just fit in the instruction cache.
#pragma once

#include "csrc/kernels/common/vector_sum.cuh"
#include "csrc/kernels/throughput/pipeline.cuh"

namespace jax_ep::throughput {

// The terms that remain of a batch, as one lane of an adder sees them. Its vectors of a row lie a
// warp apart.
struct Terms {
  BatchHeader header;
  const float* weight;
  uint4* row;  // Its first vector.
  int row_vectors;

  __device__ bool has(int steps) const { return header.first_has(steps); }
  __device__ uint4& at(int strip) const { return row[strip * kWarpSize]; }
  __device__ bool is_empty() const { return header.size == 0; }
  __device__ Terms rest() const {
    return {header.rest(), weight + 1, row + row_vectors, row_vectors};
  }
};

// A lane's sums where it has several vectors of each row. Unless they `kNest`, no term stashes or
// recalls, and every sum is partial. Without `kBatches`, stages_for() must give batches of one row.
template <typename Scalar, bool kNest, int kStrips, bool kBatches = true>
struct WideSums {
  VectorSum<Scalar> sums[kStrips];
  uint4* stash;  // As many vectors. Neither registers nor shared memory have room for them.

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

// The same where it has one. It reads ahead, since a row is too little work to hide a load.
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

// An adder's whole life.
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
    uint4 stashed[kMaxStrips];
    uint4* stash = ptx::in_local_memory(stashed);
    if (stages.strips == 2) return run(WideSums<Scalar, true, 2>{{}, stash});
    if (nests) return run(WideSums<Scalar, true, kMaxStrips, kNetwork>{{}, stash});
    run(WideSums<Scalar, false, kMaxStrips, kNetwork>{});
  });
}

}  // namespace jax_ep::throughput
