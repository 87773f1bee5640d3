// The Drain of a product that only stores its sums. A consumer's instructions slow the tensor cores
// down, so TMA works out the addresses and the edges.
#pragma once

#include "csrc/device/ptx.cuh"
#include "csrc/gemm/sm90/drain.cuh"

namespace jax_ep::gemm {

template <typename T>
struct BulkStore {
  using Value = T;
  static constexpr int kHalves = 1;

  ResultRows result;
  int width;
  // [L, 1, width]. It gets the last row of a box of rows that follows a group's `height`.
  ResultRows d_bias{};
  int height = INT32_MAX;

  static BulkStore of(const Call& call) {
    const Joined result = call.joined("result");
    BulkStore store{{result, sizeof(T)}, result.home.size(result.home.shape.size() - 1)};
    if (const Array d_bias = call.optional("d_bias"); d_bias.data)
      store.d_bias = {{d_bias}, sizeof(T)}, store.height = result.home.size(1);
    return store;
  }

  // That of a warp's first columns. Its `y` is the rows to leave out.
  __device__ Box box(const Corner& corner) const {
    const int byte = corner.column * sizeof(T);
    if (corner.row < height) return result.box(corner.group, corner.row, max(corner.skip, 0), byte);
    const int row = corner.row - height - (kBoxLines - 1);
    return d_bias.box(corner.group, row, -row, byte);
  }
};

// Shared memory has room for one piece: half of the sums, or in float32 a quarter.
template <typename T>
class Drain<BulkStore<T>> {
  static_assert(ResultRows::kLines == kWarpRows);
  static constexpr int kBoxColumns = kLineBytes / sizeof(T), kPieceBoxes = 2;
  static constexpr int kPieces = kTileColumns / kBoxColumns / kPieceBoxes;
  static constexpr int kBoxWords = kWarpRows * kLineBytes / sizeof(Word<T>) / kWarpSize;
  static constexpr int kPieceWords = kPieceBoxes * kBoxWords;

 public:
  using Staged = Staging<BulkStore<T>, kWarpRows, kBoxColumns>[kPieceBoxes];
  static constexpr int kAdvances = kPieces / 2;

  __device__ Drain(const BulkStore<T>& store, Staged& staged) : store_(store), staged_(staged) {}
  __device__ ~Drain() { ptx::await_bulk_writes(); }

  __device__ bool is_empty() const { return left_ == 0; }

  __device__ void take(const float (&sums)[kSumsPerThread], const Tile& tile) {
    next_ = store_.box(corner_of<BulkStore<T>>(tile, this_warp() * kWarpRows));
    if (uniform(next_.y) >= kWarpRows) return;
    round_sums<T>(held_, sums);
#pragma unroll
    for (int i = 0; i < kAdvances; ++i) send();
    round_sums<T>(held_, sums + kSumsPerThread / 2);
    left_ = kAdvances;
  }

  __device__ void advance() {
    if (is_empty()) return;
    send();
    --left_;
  }

 private:
  __device__ void send() {
    ptx::await_bulk_reads();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kPieceBoxes; ++i) stage_words<kBoxWords>(staged_[i], held_ + i * kBoxWords);
#pragma unroll  // Registers can be indexed only by constants, so the next piece moves to the front.
    for (int i = kPieceWords; i < std::size(held_); ++i) held_[i - kPieceWords] = held_[i];
    ptx::fence_shared_proxy();
    __syncwarp();
    if (cute::elect_one_sync()) {  // It is the same lane every time.
#pragma unroll
      for (int i = 0; i < kPieceBoxes; ++i) {
        const auto* lines = reinterpret_cast<const std::byte*>(&staged_[i]) + next_.y * kLineBytes;
        cute::SM90_TMA_STORE_3D::copy(next_.map, lines, next_.x + i * kLineBytes, next_.y, next_.z);
      }
      cute::tma_store_arrive();
    }
    next_.x += kPieceBoxes * kLineBytes;
  }

  const BulkStore<T>& store_;
  Staged& staged_;
  Word<T> held_[kAdvances * kPieceWords];
  int left_ = 0;  // The pieces in `held_`.
  Box next_;
};

}  // namespace jax_ep::gemm
