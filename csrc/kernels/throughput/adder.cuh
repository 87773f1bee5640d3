// A pipeline's adders. Each takes every row in turn, so the time from one row to the next bounds
// what an SM can sum, and every branch and spill in this loop counts.
#pragma once

#include "csrc/kernels/common/vector_sum.cuh"
#include "csrc/kernels/throughput/pipeline.cuh"

namespace jax_ep::throughput {

// A batch in a stage's buffer, as one lane of an adder sees it. Its vectors of a row lie a warp
// apart.
struct Batch {
  BatchHeader header;
  const float* weights;
  uint4* first;  // Its first vector of the first row.
  int row_vectors;

  __device__ bool has_row(int in_batch) const { return header.has(BatchHeader::kHasRow, in_batch); }
  __device__ bool has(int steps, int in_batch) const { return header.has(steps, in_batch); }
  __device__ uint4& at(int in_batch, int strip) const {
    return first[in_batch * row_vectors + strip * kWarpSize];
  }
};

// A lane's sums where it has several vectors of each row. Unless they `kNest`, every term has a
// row, and none stashes or recalls.
template <typename Scalar, bool kNest, int kStrips, bool kBatches = true>
struct WideSums {
  VectorSum<Scalar> sums[kStrips];
  uint4* stash;  // As many vectors. Neither registers nor shared memory have room for them.

  __device__ void add(const Batch& batch) {
    const int size = !kBatches ? 1 : batch.header.size;
#pragma unroll 1
    for (int in_batch = 0; in_batch < size; ++in_batch) add(batch, in_batch);
  }

 private:
  template <typename Visit>
  __device__ static void for_each_strip(Visit visit) {
#pragma unroll
    for (int i = 0; i < kStrips; ++i) visit(i);
  }

  __device__ void add(const Batch& batch, int in_batch) {
    if (!kNest || batch.has_row(in_batch)) {
      const float weight = batch.weights[in_batch];
      for_each_strip([&](int i) { sums[i].add(batch.at(in_batch, i), weight); });
    }
    if (kNest) {
      if (!batch.has(kRecalls | kStashes | kCloses, in_batch)) return;
      if (batch.has(kRecalls, in_batch)) for_each_strip([&](int i) { sums[i].add(stash[i], 1); });
      if (batch.has(kStashes, in_batch)) for_each_strip([&](int i) { stash[i] = sums[i].take(); });
    }
    if (batch.has(kCloses, in_batch))
      for_each_strip([&](int i) { batch.at(in_batch, i) = sums[i].take(); });
  }
};

// The same where it has one. It reads ahead, since a row is too little work to hide a load.
template <typename Scalar>
struct NarrowSums {
  VectorSum<Scalar> sum;
  uint4 stash;

  __device__ void add(const Batch& batch) {
    uint4 loaded[kMaxBatch];
#pragma unroll
    for (int in_batch = 0; in_batch < kMaxBatch; ++in_batch)
      loaded[in_batch] = batch.has_row(in_batch) ? batch.at(in_batch, 0) : uint4{};
#pragma unroll
    for (int in_batch = 0; in_batch < kMaxBatch; ++in_batch) {
      if (in_batch == batch.header.size) break;
      sum.add(loaded[in_batch], batch.has_row(in_batch) ? batch.weights[in_batch] : 0);
      if (!batch.has(kRecalls | kStashes | kCloses, in_batch)) continue;
      if (batch.has(kRecalls, in_batch)) sum.add(stash, 1);
      if (!batch.has(kStashes | kCloses, in_batch)) continue;
      const uint4 rounded = sum.take();
      if (batch.has(kStashes, in_batch)) stash = rounded;
      if (batch.has(kCloses, in_batch)) batch.at(in_batch, 0) = rounded;
    }
  }
};

// An adder's whole life. `observe(header)` runs once a batch has loaded. Narrow rows' code is long,
// so both pipelines share one copy in the instruction cache.
template <bool kNetwork, typename Observe>
__device__ void run_adder(Element element, const Stages& stages, StageSync* syncs, Range own,
                          int member, bool nests, Observe observe) {
  const int offset = member * stages.strips * kStripBytes + this_lane() * kVectorBytes;
  const auto run = [&](auto sums, auto observe) {
    read_batches(stages, syncs, own, offset,
                 [&](const StageSync& sync, BatchHeader header, uint4* first) {
                   observe(header);
                   sums.add({header, sync.weights, first, stages.slot_bytes / int(kVectorBytes)});
                 });
  };
  with_scalar(element, [&]<typename Scalar>(Scalar) {
    if (stages.strips == 1) return run(NarrowSums<Scalar>{}, observe);
    uint4 stashed[kMaxStrips];
    uint4* stash = ptx::in_local_memory(stashed);
    if (stages.strips == 2) return run(WideSums<Scalar, true, 2>{{}, stash}, observe);
    if (nests) return run(WideSums<Scalar, true, kMaxStrips, kNetwork>{{}, stash}, observe);
    run(WideSums<Scalar, false, kMaxStrips, kNetwork>{}, [](BatchHeader) {});
  });
}

}  // namespace jax_ep::throughput
