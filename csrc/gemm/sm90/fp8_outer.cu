// The weights' gradient in FP8. Both operands are `RoundedColumns`, so a step is one block of rows,
// and each row and column of the tile has a scale of its own in each step.
#include "csrc/gemm/epilogue/store.cuh"
#include "csrc/gemm/sm90/drain.cuh"

namespace jax_ep::gemm {
namespace {

using Instruction = gmma::MMA_64x128x32_F32E4M3E4M3_SS_TN<>;
constexpr int kSums = std::extent_v<Instruction::CRegisters>;
constexpr int kBlockColumns = 2 * kSums, kBlocks = kTileColumns / kBlockColumns;

struct Factor {
  Matrices values;
  const nv_bfloat16* scales;

  Factor() = default;
  Factor(const Call& call, const std::string& name)
      : values(call[name + ".values"], 1), scales(call[name + ".scales"]) {}
};

template <typename T>
struct OuterFp8Product {
  static constexpr int kStepDepth = kScaleBlock;
  static constexpr int kProducerRegisters = 40;
  static constexpr int kStagedColumns = kLineBytes / sizeof(T);
  using Staged = Staging<Store<T>, kWarpRows, kStagedColumns>;

  // They stay in bfloat16, since the tensor cores take nearly all that shared memory can deliver.
  struct Scales {
    uint2 rows[kWarpSize];
    // Of every eight columns, a consumer lane has one pair. Here it finds four such side by side.
    alignas(kVectorBytes) uint32_t columns[kTileColumns / 32][4][4];
  };
  struct Scratch {
    Staged staged[kConsumerWarps];
    Scales scales[kStages];
  };
  using Memory = Shared<Scratch>;

  struct StepScales {
    uint2 rows;
    uint4 columns;
  };
  struct Step {
    int part;
    int block;  // -1 for a group with no rows.
  };

  Factor left[kMaxLayerParts];
  Factor right[kMaxLayerParts];
  PartBounds parts;
  int height;
  Store<T> epilogue;

  __device__ Step locate(const Tile& tile, int first) const {
    const auto at = parts.find<kStepDepth>(tile.group, (first - tile.first) / kStepDepth);
    return {at.part, at.row < at.begin ? -1 : at.row / kStepDepth};
  }
  __device__ Box left_box(const Tile& tile, Step at, int box) const {
    return left[at.part].values.box(at.block, tile.row + box * kBoxLines, 0);
  }
  __device__ Box right_box(const Tile& tile, Step at, int box) const {
    return right[at.part].values.box(at.block, tile.column_tile * kTileColumns + box * kBoxLines,
                                     0);
  }

  __device__ StepScales load_scales(const Tile& tile, int first) const {
    const auto [part, block] = locate(tile, first);
    const int row = tile.row + 4 * this_lane();
    const int column = tile.column_tile * kTileColumns + 8 * this_lane();
    const nv_bfloat16* rows = left[part].scales + int64_t{block} * height + row;
    const nv_bfloat16* columns = right[part].scales + int64_t{block} * epilogue.width + column;
    StepScales scales{};
    if (block >= 0 && row >= 0) scales.rows = __ldg(reinterpret_cast<const uint2*>(rows));
    if (block >= 0 && column < epilogue.width)
      scales.columns = __ldg(reinterpret_cast<const uint4*>(columns));
    return scales;
  }

  __device__ static void publish(const StepScales& scales, Scratch& scratch, int slot) {
    const auto& [a, b, c, d] = scales.columns;
    const uint32_t pairs[] = {a, b, c, d};
    scratch.scales[slot].rows[this_lane()] = scales.rows;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      scratch.scales[slot].columns[this_lane() / 4][i][this_lane() % 4] = pairs[i];
    __syncwarp();  // One lane arrives for all.
  }

  __device__ void consume(Memory& shared) const {
    const int box = this_warp() / kGroupWarps;
    Steps steps(shared);
    for (Tile tile; (tile = steps.next_tile()).exists();) {
      const int count = uniform(tile.steps(kStepDepth));
      if (uniform(tile.skip) >= (box + 1) * kBoxLines) {
        steps.skip(count);
        continue;
      }
      float sums[kBlocks][kSums] = {};
      for (int step = 0; step < count; ++step) add_step(sums, shared, steps, box);
      finish(sums, shared.scratch.staged[this_warp()], tile);
    }
  }

  // Of each four sums, the first two are one row's and the others are eight rows below.
  __device__ static void add_step(float (&sums)[kBlocks][kSums], const Memory& shared,
                                  Steps<Memory>& steps, int box) {
    const int slot = steps.acquire();
    const Scales& scales = shared.scratch.scales[slot];
    const auto* own = reinterpret_cast<const nv_bfloat16*>(scales.rows) +
                      threadIdx.x / kWarpSize * kWarpRows + this_lane() / 4;
    const float row_scales[] = {own[0], own[8]};
    const Operand<Major::K> rows(shared.stages[slot].left[box]);
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const Operand<Major::K> columns(shared.stages[slot].right[2 * block]);
      Vector<nv_bfloat16> column_scales[4];  // First, or they would queue behind the operands.
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        column_scales[i] = *reinterpret_cast<const Vector<nv_bfloat16>*>(
            scales.columns[4 * block + i][this_lane() % 4]);
      }
      float product[kSums];
      pin(product);
      start_slices<Instruction>(product, false, rows, columns);
      cute::warpgroup_wait<0>();
      pin(product);
      if (block == kBlocks - 1) steps.release(0);
#pragma unroll
      for (int i = 0; i < kSums; ++i) {
        const float by_column = column_scales[i / 16][i / 4 % 4 * 2 + i % 2];
        sums[block][i] = fmaf(product[i] * row_scales[i / 2 % 2], by_column, sums[block][i]);
      }
    }
  }

  __device__ void finish(const float (&sums)[kBlocks][kSums], Staged& staged,
                         const Tile& tile) const {
    Corner corner = corner_of<Store<T>>(tile, this_warp() * kWarpRows);
#pragma unroll
    for (int first = 0; first < kTileColumns; first += kStagedColumns) {
      Word<T> words[sizeof(Staged) / sizeof(Word<T>) / kWarpSize];
      round_sums<T>(words, &sums[first / kBlockColumns][first % kBlockColumns / 2]);
      __syncwarp();
      stage_words<std::size(words)>(staged, words);
      __syncwarp();
      staged.template finish_passes<kWarpRows / Staged::kPassRows>(epilogue, corner, 0);
      corner.column += kStagedColumns;
    }
  }
};

// The operands are as in `multiply_outer_parts`, with rows that are counted in whole blocks.
template <typename T>
void multiply_outer_fp8(const Call& call) {
  OuterFp8Product<T> product{.parts = part_bounds(call),
                             .height = call["left.0.values"].size(1),
                             .epilogue = Store<T>::of(call)};
  for (int i = 0; i < product.parts.count; ++i) {
    product.left[i] = {call, "left." + std::to_string(i)};
    product.right[i] = {call, "right." + std::to_string(i)};
  }
  launch(call, product,
         tile_outer_products(call, INT32_MAX - kScaleBlock, count_column_tiles(product.epilogue)));
}

template <typename T>
bool register_product() {
  return register_kernels<T>(kHopper, {{"multiply_outer_fp8", multiply_outer_fp8<T>}});
}

const bool kRegistered =
    register_product<nv_bfloat16>() && register_product<half>() && register_product<float>();

}  // namespace
}  // namespace jax_ep::gemm
