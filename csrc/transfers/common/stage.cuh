// A stage is one warp with one buffer in shared memory. Every row passes through a stage, by bulk
// copy where the GPU and the addresses allow it, and by the warp's own vector accesses elsewhere.
#pragma once

#include "csrc/device/ptx.cuh"
#include "csrc/protocol/teams.h"
#include "csrc/transfers/common/warp_copy.cuh"
#include "csrc/transfers/common/work_sharing.cuh"
#include "csrc/transfers/ops.h"

namespace jax_ep {

__device__ inline std::byte* stage_memory() {
  // The device linker ignores an alignment here, and bulk copies are slow without one.
  extern __shared__ __align__(16) std::byte buffers[];
  return buffers + -ptx::shared_address(buffers) % kStageAlignment;
}

__device__ inline std::byte* stage_buffer(int stage, int slot_bytes) {
  return stage_memory() + stage * slot_bytes;
}

__host__ __device__ inline bool aligned(const void* global, int bytes) {
  return (uintptr_t(global) | bytes) % kVectorBytes == 0;
}

// One lane's copy in a batch. It copies nothing if `bytes` is 0.
template <typename Byte>
struct Copy {
  Byte* global;
  int offset;  // In the stage's buffer.
  int bytes;
};

// The whole warp calls every method.
class Stage {
 public:
  __device__ Stage(std::byte* buffer, ptx::Barrier& loaded, bool bulk_copies)
      : buffer_(buffer), loaded_(loaded), bulk_(ptx::kHasBulkCopies && bulk_copies) {
    if (leader()) {
      loaded_.init(1);
      ptx::fence_shared_proxy();
    }
    __syncwarp();
  }

  __device__ ~Stage() { await_stores(); }

  __device__ std::byte* buffer() const { return buffer_; }

  __device__ void load_row(const Columns& columns, int row) {
    load(columns.offset, columns.input(row), columns.bytes);
  }

  __device__ void store_row(const Columns& columns, int row) {
    store(columns.output(row), columns.offset, columns.bytes, ptx::Reuse::kStream);
  }

  // A lane must have acquired the slot's signal first.
  __device__ void load_slot(const std::byte* slot, int bytes) {
    order_against_signals();
    load(0, slot, bytes);
  }

  // Lanes must have acquired the slot's credits first.
  __device__ void store_slot(std::byte* slot, int bytes, ptx::Reuse reuse) {
    order_against_signals();
    store(slot, 0, bytes, reuse);
  }

  // Each lane loads its own row. With bulk copies, every row must be aligned.
  __device__ void load_each(Copy<const std::byte> own) {
    if (!bulk_)
      return one_by_one(own, [&](auto each) { load(each.offset, each.global, each.bytes); });
    reclaim();
    loading_ = true;
    if (own.bytes > 0)
      ptx::bulk_load(buffer_ + own.offset, own.global, own.bytes, loaded_, ptx::Reuse::kStream);
  }

  // Each lane stores its own row, aligned as above. The loads must have been awaited.
  __device__ void store_each(Copy<std::byte> own, ptx::Reuse reuse) {
    if (!bulk_)
      return one_by_one(own, [&](auto each) { send(each.global, each.offset, each.bytes, reuse); });
    if (own.bytes > 0) ptx::bulk_store(own.global, buffer_ + own.offset, own.bytes, reuse);
  }

  // Call this after lanes have acquired signals or credits, and before copying from or to those
  // slots.
  __device__ void order_against_signals() {
    __syncwarp();
    ptx::fence_global_proxy();
  }

  // Afterwards the buffer holds all that was loaded, and a slot that was read may be given back.
  __device__ void await_loads() {
    if (!loading_) return;
    if (loads_by_lanes_) {
      ptx::await_vector_loads();
      ptx::fence_shared_proxy();
    }
    __syncwarp();
    if (leader()) loaded_.arrive();
    loaded_.wait(parity_);
    parity_ ^= 1;
    loading_ = false;
  }

  // Afterwards any lane may signal that the stores have landed.
  __device__ void await_stores() {
    ptx::await_bulk_writes();
    ptx::fence_global_proxy();
    __syncwarp();
  }

  // Afterwards the buffer may be overwritten. Loads do this themselves.
  __device__ void reclaim() {
    ptx::await_bulk_reads();
    __syncwarp();
  }

 private:
  __device__ static bool leader() { return this_lane() == 0; }

  template <typename Byte, typename Visit>
  __device__ static void one_by_one(Copy<Byte> own, Visit visit) {
    for_each_lane(own.bytes > 0, own, visit);
  }

  __device__ void load(int offset, const std::byte* from, int bytes) {
    reclaim();
    loading_ = true;
    loads_by_lanes_ |= !bulk_ || !aligned(from, bytes);
    std::byte* to = buffer_ + offset;
    if (!aligned(from, bytes)) [[unlikely]] {
      copy_by_lanes<4>(to, from, bytes);
    } else if (!bulk_) [[unlikely]] {
#pragma unroll 1
      for (int i = this_lane() * kVectorBytes; i < bytes; i += kWarpSize * kVectorBytes) {
        ptx::vector_load(to + i, from + i);
      }
    } else if (leader()) {
      ptx::bulk_load(to, from, bytes, loaded_, ptx::Reuse::kStream);
    }
  }

  __device__ void store(std::byte* to, int offset, int bytes, ptx::Reuse reuse) {
    await_loads();
    send(to, offset, bytes, reuse);
  }

  __device__ void send(std::byte* to, int offset, int bytes, ptx::Reuse reuse) {
    if (!bulk_ || !aligned(to, bytes)) [[unlikely]] {
      copy_by_lanes<1>(to, buffer_ + offset, bytes);
    } else if (leader()) {
      ptx::bulk_store(to, buffer_ + offset, bytes, reuse);
    }
  }

  std::byte* const buffer_;
  ptx::Barrier& loaded_;
  const bool bulk_;
  bool loading_ = false;
  bool loads_by_lanes_ = false;  // Whether any load so far has gone without a bulk copy.
  uint32_t parity_ = 0;
};

}  // namespace jax_ep
