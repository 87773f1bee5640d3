// The products with weights of 4 bits, [L, columns, depth / 2], in either format.
//
// Only WGMMA's left operand can come from registers, where the weights are widened. So this
// computes the transposed product. Each warp group has 128 columns, and all of the tile's rows.
#include "csrc/gemm/epilogue/activation.cuh"
#include "csrc/gemm/epilogue/store.cuh"
#include "csrc/gemm/sm90/four_bits.cuh"
#include "csrc/gemm/sm90/pipeline.cuh"
#include "csrc/gemm/sm90/tensor_cores.cuh"

namespace jax_ep::gemm {
namespace {

constexpr int kStepRuns = kBoxLines / kRun;
constexpr int kRunSlices = kSlices / kStepRuns;
constexpr int kPackedLineBytes = kStepRuns * kVectorBytes;
constexpr int kGroupBoxes = kRightBoxes / 2;
constexpr int kGroupColumns = kGroupBoxes * kBoxLines;

// Four adjacent lanes, a quad, have the same four columns: two in each of their warp group's boxes.
constexpr int kQuads = kConsumerWarps * kWarpSize / 4;
constexpr int kQuadColumns = 2 * kGroupBoxes;

// The place of one of a quad's columns in the tile.
__device__ int column_of(unsigned quad, int index) {
  return quad / 32 * kGroupColumns + index / 2 * kBoxLines + quad % 32 / 8 * 16 + index % 2 * 8 +
         quad % 8;
}

struct alignas(kVectorBytes) QuadScales {
  uint32_t bits[kQuadColumns];
};

template <typename T, int kRows>
using Instruction = std::conditional_t<
    std::is_same_v<T, half>,
    std::conditional_t<kRows == kTileRows, gmma::MMA_64x128x16_F32F16F16_RS<Major::K, Major::K>,
                       gmma::MMA_64x64x16_F32F16F16_RS<Major::K, Major::K>>,
    std::conditional_t<kRows == kTileRows, gmma::MMA_64x128x16_F32BF16BF16_RS<Major::K, Major::K>,
                       gmma::MMA_64x64x16_F32BF16BF16_RS<Major::K, Major::K>>>;

// A quad's values and scales for one step.
struct Packed {
  uint4 runs[kStepRuns][kQuadColumns];
  QuadScales scales[kStepRuns];

  // The left operand of one instruction. Of each word, a quad's lanes take one byte each.
  template <typename Format, typename T>
  __device__ void widen(uint32_t (&pairs)[4], int box, int slice) const {
    const uint32_t own_byte = 0x4440 + this_lane() % 4;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int run = slice / kRunSlices, column = 2 * box + i;
      const Widener<Format, T> widener(scales[run].bits[column]);
      const auto& [a, b, c, d] = runs[run][column];
      pairs[i] = widener.pair(__byte_perm(slice % kRunSlices ? c : a, 0, own_byte));
      pairs[i + 2] = widener.pair(__byte_perm(slice % kRunSlices ? d : b, 0, own_byte));
    }
    pin(pairs);
  }
};

// A warp group's sums wait in shared memory, and it finishes them during the next tile's steps.
template <typename Epilogue>
class Backlog {
 public:
  using Staged = Staging<Epilogue, kTileRows, kGroupColumns>;
  static constexpr int kPassesAtOnce = Epilogue::kIsCheap ? 2 : 1;
  static constexpr int kStride = kGroupWarps * Staged::kPassRows;
  static constexpr int kAdvances = kTileRows / (kPassesAtOnce * kStride);

  __device__ Backlog(const Epilogue& epilogue, Staged& staged)
      : epilogue_(epilogue), staged_(staged) {}

  // The sums are those of the tile's last rows. There must have been kAdvances since the last call.
  template <int kSums>
  __device__ void take(const float (&sums)[kGroupBoxes][kSums], float factor, const Tile& tile) {
    corner_ = corner_of<Epilogue>(tile, 0);
    corner_.column += warp_ / kGroupWarps * Staged::kResultColumns;
    top_ = warp_ % kGroupWarps * Staged::kPassRows;
    epilogue_.prefetch(Staged::place(corner_, top_));
    const int matrix = this_lane() / 8;
    meet();
#pragma unroll
    for (int box = 0; box < kGroupBoxes; ++box) {
      const auto pair = [&](int i) {
        return round_pair<typename Epilogue::Value>(factor * sums[box][i],
                                                    factor * sums[box][i + 1]);
      };
#pragma unroll
      for (int i = 0; i < kSums; i += 8) {
        const int row = kTileRows - 2 * (kSums - i) + matrix / 2 * 8 + this_lane() % 8;
        store_transposed_matrices(staged_.at(row, box * 8 + warp_ % kGroupWarps * 2 + matrix % 2),
                                  pair(i), pair(i + 2), pair(i + 4), pair(i + 6));
      }
    }
    meet();
  }

  __device__ void advance() {
    const int top = top_;
    top_ += kPassesAtOnce * kStride;
    if (top_ - kStride + Staged::kPassRows <= corner_.skip) return;
    if (top_ < kTileRows) epilogue_.prefetch(Staged::place(corner_, top_));
    staged_.template finish_passes<kPassesAtOnce, kStride>(epilogue_, corner_, top);
  }

 private:
  __device__ void meet() const {
    cutlass::arch::NamedBarrier::sync(kGroupWarps * kWarpSize, warp_ / kGroupWarps);
  }

  const Epilogue& epilogue_;
  Staged& staged_;
  const int warp_ = this_warp();
  Corner corner_{.skip = kTileRows};
  int top_ = 0;
};

template <typename Epilogue>
struct FourBitProduct {
  static constexpr int kStepDepth = kBoxLines;
  static constexpr int kProducerRegisters = 56;
  using T = typename Epilogue::Value;
  using Staged = typename Backlog<Epilogue>::Staged;
  struct Scratch {
    Staged staged[kConsumerWarps / kGroupWarps];
    QuadScales scales[kStages][kQuads][kStepRuns];
  };
  using Memory = Shared<Scratch, kPackedLineBytes>;

  // What a producer lane loads for a step. Adjacent lanes take a column's adjacent scales.
  static constexpr int kLaneQuads = kQuads * kStepRuns / kWarpSize;
  struct StepScales {
    QuadScales quads[kLaneQuads];
  };

  Rows rows;
  Stack weights;
  const std::byte* scales;  // [L, columns, num_runs]
  int num_runs;
  bool is_int4;
  Epilogue epilogue;

  __device__ int operand_column(const Tile& tile, int offset) const {
    return Staged::operand_column(epilogue, tile.column_tile * kTileColumns + offset);
  }

  __device__ StepScales load_scales(const Tile& tile, int first) const {
    return is_int4 ? load_scales<Int4>(tile, first) : load_scales<Mxfp4>(tile, first);
  }

  // Runs past the depth get a scale that makes their values zero.
  template <typename Format>
  __device__ StepScales load_scales(const Tile& tile, int first) const {
    const int run = first / kRun + this_lane() % kStepRuns;
    StepScales loaded{};
    if (run >= num_runs) return loaded;
    const int columns = epilogue.width * Epilogue::kHalves;
    using Scale = typename Format::Scale;
    const unsigned stride = num_runs * sizeof(Scale);
    const std::byte* own = scales + int64_t{tile.group} * columns * stride + run * sizeof(Scale);
    asm("" : "+l"(own));  // Otherwise the compiler adds its terms to each address.
    const int lane_column = column_of(this_lane() / kStepRuns, 0);
#pragma unroll
    for (int i = 0; i < kLaneQuads; ++i) {
#pragma unroll
      for (int j = 0; j < kQuadColumns; ++j) {
        const int column =
            operand_column(tile, column_of(i * kQuads / kLaneQuads, j)) + lane_column;
        const uint64_t offset = uint64_t{unsigned(min(column, columns - 1))} * stride;
        loaded.quads[i].bits[j] = __ldg(reinterpret_cast<const Scale*>(own + offset));
      }
    }
    return loaded;
  }

  __device__ static void publish(const StepScales& loaded, Scratch& scratch, int slot) {
#pragma unroll
    for (int i = 0; i < kLaneQuads; ++i) {
      const int quad = (i * kWarpSize + this_lane()) / kStepRuns;
      scratch.scales[slot][quad][this_lane() % kStepRuns] = loaded.quads[i];
    }
    __syncwarp();  // One lane arrives for all.
  }

  __device__ int locate(const Tile&, int first) const { return first; }
  __device__ Box left_box(const Tile& tile, int first, int box) const {
    return rows.box(tile.row + box * kBoxLines, tile.row + tile.skip, first);
  }
  __device__ Box right_box(const Tile& tile, int first, int box) const {
    return weights.box(tile.group, operand_column(tile, box * kBoxLines), first / 2);
  }

  __device__ void consume(Memory& shared) const {
    Steps steps(shared);
    Backlog<Epilogue> backlog(epilogue, shared.scratch.staged[this_warp() / kGroupWarps]);
    for (Tile tile; (tile = steps.next_tile()).exists();) {
      const auto multiply_in = [&]<typename Format>(Format) {
        if (uniform(tile.skip) >= kBoxLines) {
          multiply<Format, kBoxLines>(shared, steps, backlog, tile);
        } else {
          multiply<Format, kTileRows>(shared, steps, backlog, tile);
        }
      };
      is_int4 ? multiply_in(Int4{}) : multiply_in(Mxfp4{});
    }
#pragma unroll 1
    for (int i = 0; i < backlog.kAdvances; ++i) backlog.advance();
  }

  // The tile's last kRows rows. Each instruction's weights are widened while the one before runs.
  template <typename Format, int kRows>
  __device__ void multiply(const Memory& shared, Steps<Memory>& steps, Backlog<Epilogue>& backlog,
                           const Tile& tile) const {
    const int count = uniform(tile.steps(kStepDepth));
    float sums[kGroupBoxes][kRows / 2] = {};
    for (auto& each : sums) pin(each);
    // The warp groups advance at even intervals and by turns, so that one is always multiplying.
    int credit = count - 1 - this_warp() / kGroupWarps * (count / 2);
#pragma unroll 1
    for (int step = 0; step < count; ++step) {
      const int slot = steps.acquire();
      const Operand<Major::K> rows(shared.stages[slot].left[kLeftBoxes - kRows / kBoxLines]);
      const Packed packed = read(shared, slot);
#pragma unroll
      for (int i = 0; i < kSlices * kGroupBoxes; ++i) {
        const int slice = i / kGroupBoxes, box = i % kGroupBoxes;
        uint32_t pairs[4];
        packed.widen<Format, T>(pairs, box, slice);
        const auto& [a, b, c, d] = pairs;
        cute::warpgroup_arrive();
        start_product<Instruction<T, kRows>>(sums[box], true, a, b, c, d, rows.slice(slice));
        cute::warpgroup_commit_batch();
        cute::warpgroup_wait<1>();
        if (i == 0) steps.release(1, step > 0);
      }
#pragma unroll 1
      for (credit += backlog.kAdvances; credit >= count; credit -= count) backlog.advance();
    }
    cute::warpgroup_wait<0>();
    for (auto& each : sums) pin(each);
    steps.release(0);
    backlog.take(sums, Widener<Format, T>::kSumFactor, tile);
  }

  __device__ static Packed read(const Memory& shared, int slot) {
    const unsigned quad = threadIdx.x / 4;
    const auto* lines = reinterpret_cast<const uint4(*)[kStepRuns]>(shared.stages[slot].right);
    Packed packed;
#pragma unroll
    for (int run = 0; run < kStepRuns; ++run) {
      packed.scales[run] = shared.scratch.scales[slot][quad][run];
#pragma unroll
      for (int i = 0; i < kQuadColumns; ++i) packed.runs[run][i] = lines[column_of(quad, i)][run];
    }
    return packed;
  }
};

template <typename Epilogue>
void multiply(const Call& call) {
  const FourBitProduct<Epilogue> product{{call["rows"], sizeof(typename Epilogue::Value)},
                                         {call.joined("weights.values"), 1, {kPackedLineBytes}},
                                         call["weights.scales"],
                                         call["weights.scales"].size(2),
                                         call.format() == WeightFormat::kInt4,
                                         Epilogue::of(call)};
  launch(call, product, tile_rows(call, call["rows"], count_column_tiles(product.epilogue)));
}

template <typename T>
bool register_products() {
  return register_kernels<T>(kHopper,
                             {
                                 {"multiply_4bit_transposed", multiply<Store<T>>},
                                 {"activate_4bit_transposed", multiply<Activate<T, 2>>},
                                 {"activate_ungated_4bit_transposed", multiply<Activate<T, 1>>},
                             });
}

const bool kRegistered = register_products<nv_bfloat16>() && register_products<half>();

}  // namespace
}  // namespace jax_ep::gemm
