// The warps that consume a stream's stages. Of each four sums of a lane, the first two belong to
// one column and two adjacent rows, and the others to the column that is eight further on.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/mma_sm80.hpp>

#include "csrc/gemm/sm90/stream.cuh"
#include "csrc/gemm/sm90/tensor_cores.cuh"

namespace jax_ep::gemm::stream {

template <int kRows>
using Sums = float[kRows / 2];

template <typename T, int kRows>
struct Instructions {
  template <typename Narrow, typename Wide>
  using ByRows = std::conditional_t<kRows == kNarrow, Narrow, Wide>;
  template <typename Half, typename Bfloat>
  using ByType = std::conditional_t<std::is_same_v<T, half>, Half, Bfloat>;
  static_assert(kRows == kNarrow || kRows == kWide);

  using Plain = ByType<ByRows<gmma::MMA_64x16x16_F32F16F16_SS<Major::MN, Major::K>,
                              gmma::MMA_64x64x16_F32F16F16_SS<Major::MN, Major::K>>,
                       ByRows<gmma::MMA_64x16x16_F32BF16BF16_SS<Major::MN, Major::K>,
                              gmma::MMA_64x64x16_F32BF16BF16_SS<Major::MN, Major::K>>>;
  using Widened = ByType<cute::SM80_16x8x16_F32F16F16F32_TN, cute::SM80_16x8x16_F32BF16BF16F32_TN>;
  using Fp8 =
      ByRows<gmma::MMA_64x16x32_F32E4M3E4M3_SS_TN<>, gmma::MMA_64x64x32_F32E4M3E4M3_SS_TN<>>;
};

// This lane's first column of a step.
__device__ inline int own_column() { return threadIdx.x / kWarpSize * 16 + this_lane() / 4; }

__device__ inline void release(cutlass::arch::ClusterBarrier& empty) {
  __syncwarp();
  if (this_lane() == 0) empty.arrive();
}

template <typename Instruction, Major kMajor, int kRows>
__device__ void start_step(Sums<kRows>& sums, const Ring<kRows>& ring, int box, bool adds) {
  const Operand<kMajor> weights(ring.weights(box));
  const Operand<Major::K> rows(ring.rows(0));
  start_slices<Instruction>(sums, adds, weights, rows);
}

template <typename T, int kRows>
__device__ void sum_plain(Sums<kRows>& sums, Ring<kRows>& ring, int num_steps) {
  const int box = this_warp() / kGroupWarps;
  cutlass::arch::ClusterBarrier* held = nullptr;
  pin(sums);
#pragma unroll 1
  for (int step = 0; step < num_steps; ++step, ring.advance()) {
    ring.await_full();
    start_step<typename Instructions<T, kRows>::Plain, Major::MN>(sums, ring, box, true);
    cute::warpgroup_wait<1>();
    if (step > 0) release(*held);
    held = &ring.empty();
  }
  cute::warpgroup_wait<0>();
  release(*held);
  pin(sums);
}

// As in fp8_operands.cuh, each step's product is scaled and added in ordinary registers. Narrow
// chunks take two steps at once, whose instructions do not wait for each other.
template <int kSteps, typename T, int kRows>
__device__ void add_fp8_steps(Sums<kRows>& sums, Ring<kRows>& ring, int box) {
  Sums<kRows> products[kSteps], scales[kSteps];
  cutlass::arch::ClusterBarrier* held[kSteps];
#pragma unroll
  for (int step = 0; step < kSteps; ++step, ring.advance()) {
    ring.await_full();
    pin(products[step]);
    start_step<typename Instructions<T, kRows>::Fp8, Major::K>(products[step], ring, box, false);
    const float* weights = ring.weight_scales() + own_column();
    const float2* rows = reinterpret_cast<const float2*>(ring.row_scales()) + this_lane() % 4;
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i)
      scales[step][i] = (i % 2 ? rows[i & ~3].y : rows[i & ~3].x) * weights[i & 2 ? 8 : 0];
    held[step] = &ring.empty();
  }
  cute::warpgroup_wait<0>();
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    pin(products[step]);
    release(*held[step]);
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) sums[i] = fmaf(scales[step][i], products[step][i], sums[i]);
  }
}

template <typename T, int kRows>
__device__ void sum_fp8(Sums<kRows>& sums, Ring<kRows>& ring, int num_steps) {
  const int box = this_warp() / kGroupWarps;
#pragma unroll 1
  for (; kRows == kNarrow && num_steps >= 2; num_steps -= 2) add_fp8_steps<2, T>(sums, ring, box);
#pragma unroll 1
  for (; num_steps > 0; --num_steps) add_fp8_steps<1, T>(sums, ring, box);
}

// Widening sets the pace here, so each warp goes its own way with `mma.sync`, which has WGMMA's
// bits. A run is one vector of a column's line, and two instructions deep. A lane has one byte of
// each of its words. The rows before kFirstRow are left out.
template <typename Format, typename T, int kFirstRow, int kRows>
__device__ void sum_four_bits(Sums<kRows>& sums, Ring<kRows>& ring, const Operands& product,
                              const Tile& tile, int pass) {
  constexpr int kStepRuns = kLineBytes / kVectorBytes;
  using Lines = const cute::uint128_t(*)[kStepRuns];
  const int column = own_column(), byte = 0x4440 + this_lane() % 4, own_row = this_lane() % 8;
  int scale_places[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    scale_places[i] = 4 * (column + 8 * i) * product.step.scale_words +
                      uintptr_t(scales_of(product, tile, pass, column + 8 * i)) % 4;
  }
  const auto add_run = [&](int run) {
    uint32_t a[2][4];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const auto* scales =
          reinterpret_cast<const std::byte*>(ring.weight_scales()) + scale_places[i];
      const Widener<Format, T> widener(
          reinterpret_cast<const typename Format::Scale*>(scales)[run]);
      const auto* line =
          reinterpret_cast<const uint4*>(ring.weights(0)) + (column + 8 * i) * kStepRuns;
      const uint4 vector = line[run ^ column % 8];
      const uint32_t words[] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
      for (int k = 0; k < 4; ++k)
        a[k / 2][k % 2 * 2 + i] = widener.pair(__byte_perm(words[k], 0, byte));
    }
    const Lines rows = reinterpret_cast<Lines>(ring.rows(run / 2)) + own_row;
#pragma unroll
    for (int top = kFirstRow; top < kRows; top += 8) {
      uint32_t b[2][2];
      cute::SM75_U32x4_LDSM_N::copy(rows[top][run % 2 * 4 + this_lane() / 8 ^ own_row], b[0][0],
                                    b[0][1], b[1][0], b[1][1]);
      float* d = sums + top / 2;
#pragma unroll
      for (int k = 0; k < 2; ++k) {
        Instructions<T, kRows>::Widened::fma(d[0], d[1], d[2], d[3], a[k][0], a[k][1], a[k][2],
                                             a[k][3], b[k][0], b[k][1], d[0], d[1], d[2], d[3]);
      }
    }
  };

#pragma unroll 1
  for (int runs = product.depth / kRun; runs > 0; runs -= kStepRuns, ring.advance()) {
    ring.await_full();
    if (runs >= kStepRuns) {
#pragma unroll
      for (int run = 0; run < kStepRuns; ++run) add_run(run);
    } else {
#pragma unroll 1
      for (int run = 0; run < runs; ++run) add_run(run);
    }
    release(ring.empty());
  }
#pragma unroll
  for (float& sum : sums) sum *= Widener<Format, T>::kSumFactor;
}

template <typename T, int kRows>
__device__ void sum_pass(Sums<kRows>& sums, Ring<kRows>& ring, const Operands& product,
                         const Tile& tile, int pass) {
  with_step(product.format, [&]<WeightFormat kFormat>() {
    if constexpr (kFormat == WeightFormat::kPlain) {
      sum_plain<T>(sums, ring, product.num_steps);
    } else if constexpr (kFormat == WeightFormat::kFp8Blocks) {
      sum_fp8<T>(sums, ring, product.num_steps);
    } else {
      using Format = std::conditional_t<kFormat == WeightFormat::kMxfp4, Mxfp4, Int4>;
      if (tile.skip < kRows / 2)
        return sum_four_bits<Format, T, 0>(sums, ring, product, tile, pass);
      sum_four_bits<Format, T, kRows / 2>(sums, ring, product, tile, pass);
    }
  });
}

__device__ inline void meet() { cutlass::arch::NamedBarrier::sync(kConsumerWarps * kWarpSize, 0); }

// Stages one pass's sums, transposed, and finishes them once the epilogue has all that it needs.
template <int kRows, typename Epilogue>
__device__ void finish_pass(const Epilogue& epilogue, const Sums<kRows>& sums, void* memory,
                            const Tile& tile, int pass) {
  using Staged = Staging<Epilogue, kRows, kPasses<Epilogue> * kColumns>;
  Staged& staged = *static_cast<Staged*>(memory);
  const int vector =
      pass % kPasses<Epilogue> * kColumns / 8 + threadIdx.x / kWarpSize * 2 + this_lane() / 8 % 2;
#pragma unroll
  for (int top = 0; top < kRows; top += 16) {
    const auto pair = [&](int i) {
      return round_pair<typename Epilogue::Value>(sums[top / 2 + 2 * i], sums[top / 2 + 2 * i + 1]);
    };
    uint4& row = staged.at(top + this_lane() / 16 * 8 + this_lane() % 8, vector);
    cute::SM90_U16x8_STSM_T::copy(pair(0), pair(1), pair(2), pair(3),
                                  reinterpret_cast<cute::uint128_t&>(row));
  }
  if ((pass + 1) % kPasses<Epilogue> != 0) return;
  meet();
  const Corner corner{tile.group, tile.row, tile.skip,
                      tile.column + pass / kPasses<Epilogue> * kColumns};
#pragma unroll 1
  for (int top = kRows - (this_warp() + 1) * Staged::kPassRows; top + Staged::kPassRows > tile.skip;
       top -= kConsumerWarps * Staged::kPassRows)
    staged.template finish_passes<1>(epilogue, corner, top);
  meet();
}

// Device code cannot call `std::visit`, which may throw.
template <typename... Types, typename Use>
__device__ void with_alternative(const std::variant<Types...>& variant, Use use) {
  ((std::holds_alternative<Types>(variant) && (use(*std::get_if<Types>(&variant)), true)) || ...);
}

template <typename T, int kRows>
__device__ void finish_tile(const Product<T>& product, const Tile& tile, Ring<kRows>& ring,
                            void* staged) {
  const Operands& operands = product.operands;
  const bool is_rehearsal = uniform(tile.is_rehearsal());
#pragma unroll 1
  for (int pass = 0; pass < min(operands.num_passes, is_rehearsal ? 2 : INT32_MAX); ++pass) {
    Sums<kRows> sums = {};
    if (!is_rehearsal) sum_pass<T>(sums, ring, operands, tile, pass);
    with_alternative(product.epilogue, [&](const auto& epilogue) {
      finish_pass<kRows>(epilogue, sums, staged, tile, pass);
    });
  }
  // With a branch here, the compiler would take the whole loop for divergent.
  const int signals =
      operands.done && !is_rehearsal && threadIdx.x == kConsumerWarps * kWarpSize - 1;
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %1, 0; @p red.release.gpu.global.add.s32 [%0], 1;}" ::"l"(
          operands.done + tile.group),
      "r"(signals)
      : "memory");
}

// Once the weights stream, a miss in the instruction cache takes microseconds. So while they wait
// for a chain's first tile, the warps rehearse both of the routed experts' epilogues, on the spare
// row.
template <typename T, int kRows>
__device__ void consume(const Chain<T>& chain, Ring<kRows>& ring) {
#pragma unroll 1
  for (int rehearsals = chain.next_ticket ? 2 : 0;; rehearsals = max(rehearsals - 1, 0)) {
    const Tile spare{rehearsals * chain.num_products / 2 - 1, 0, chain.num_rows + 1 - kRows,
                     kRows - 1};
    const Tile tile = rehearsals > 0 ? spare : ring.next_tile();
    if (tile.product < 0) break;
    finish_tile(chain.products[tile.product], tile, ring,
                ring.template at<std::byte>(chain.layout.staged));
  }
  const auto* store = std::get_if<Store<T>>(&chain.products[0].epilogue);
  if (!chain.zero_tail || !store) return;
  const int first = ring.template at<GroupStart>(chain.layout.starts)[chain.num_groups].row;
  auto* tail = reinterpret_cast<uint4*>(store->result.at(0, first, 0));
  const int64_t count = int64_t{chain.num_rows - first} * store->width / Vector<T>::kSize;
  constexpr int kConsumers = kConsumerWarps * kWarpSize;
#pragma unroll 1
  for (int64_t i = blockIdx.x * kConsumers + threadIdx.x; i < count; i += gridDim.x * kConsumers)
    tail[i] = {};
}

}  // namespace jax_ep::gemm::stream
