// How the block-scaled operands of an FP8 product reach a stage. A step is one scale block deep.
// The tensor cores sum FP8 products with too few bits, so each step's sums are scaled and added up
// in ordinary registers.
#pragma once

#include "csrc/gemm/epilogue/activation.cuh"
#include "csrc/gemm/epilogue/store.cuh"
#include "csrc/gemm/sm90/pipeline.cuh"
#include "csrc/gemm/sm90/tensor_cores.cuh"

namespace jax_ep::gemm {

// A tile has two blocks of columns, which for a gated epilogue are the gate's and the up
// projection's. If kScaleBlock does not divide the width, the second block then begins within one
// of the weights' scale blocks and ends in the next, so a step has three scales of the weights.
inline constexpr int kBlocks = kTileColumns / kScaleBlock;
inline constexpr int kWeightScales = kBlocks + 1;

// The rows' scales lie in fours: those of rows r, r + 1, r + 8 and r + 9. Of every 16 rows, a
// consumer lane needs only one such four.
using RowScales = float4[kTileRows / 4];

__device__ inline int row_of(int quad, int index) {
  return quad / 4 * 16 + quad % 4 * 2 + index / 2 * 8 + index % 2;
}

// What one lane of a producer warp loads for a step, while it waits for the stage.
struct StepScales {
  float rows[4];
  float weights[kWeightScales];
};

// The weights are [L, columns, depth] if kMajor is K, and else [L, depth, columns]. They have a
// scale for each square of kScaleBlock, or if kMajor is K perhaps for each column. The rows have
// one for each run of kScaleBlock values, as [steps, rows], so that a step's lie together.
template <typename Epilogue, Major kMajor>
struct Fp8Operands {
  static constexpr int kStepDepth = kScaleBlock;
  static constexpr int kProducerRegisters = 40;

  Rows rows;
  Stack weights;
  const float* row_scales;
  const float* weight_scales;
  int num_rows;
  int num_steps;
  int column_blocks;
  int straddle;  // The columns of the second block from here on take the third scale.
  bool by_channel;
  Epilogue epilogue;

  static Fp8Operands of(const Call& call) {
    const auto epilogue = Epilogue::of(call);
    const bool by_channel = call.format() == WeightFormat::kFp8Channels;
    if (by_channel && kMajor != Major::K)
      throw std::invalid_argument("weights with a scale for each channel must be transposed");
    return {{call["rows.values"], 1},
            {call.joined("weights.values"), 1},
            call["rows.scales"],
            call["weights.scales"],
            call["rows.values"].size(0),
            ceil_div(call["rows.values"].size(1), kScaleBlock),
            ceil_div(epilogue.width * Epilogue::kHalves, kScaleBlock),
            kScaleBlock - epilogue.width % kScaleBlock,
            by_channel,
            epilogue};
  }

  __device__ int operand_column(const Tile& tile, int offset) const {
    return Staging<Epilogue, 1, kTileColumns>::operand_column(
        epilogue, tile.column_tile * kTileColumns + offset);
  }

  __device__ bool takes_third_scale(int block, int column) const {
    return Epilogue::kHalves == 2 && block == 1 && column >= straddle;
  }

  __device__ StepScales load_scales(const Tile& tile, int first) const {
    const int step = first / kScaleBlock;
    StepScales scales{};
    const float* of_tile = row_scales + (int64_t{step} * num_rows + tile.row);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      scales.rows[i] = __ldg(of_tile + max(row_of(this_lane(), i), tile.skip));
    if (kMajor == Major::K && by_channel) return scales;  // The consumers load those.
#pragma unroll
    for (int i = 0; i < kBlocks + Epilogue::kHalves - 1; ++i) {
      const unsigned column = operand_column(tile, i > 0 ? kScaleBlock : 0);
      const int block = min(int(column / kScaleBlock) + (i == kBlocks), column_blocks - 1);
      const int index =
          kMajor == Major::K ? block * num_steps + step : step * column_blocks + block;
      scales.weights[i] = __ldg(weight_scales + tile.group * num_steps * column_blocks + index);
    }
    return scales;
  }

  __device__ int locate(const Tile&, int first) const { return first; }
  __device__ Box left_box(const Tile& tile, int first, int box) const {
    return rows.box(tile.row + box * kBoxLines, tile.row + tile.skip, first);
  }
  __device__ Box right_box(const Tile& tile, int first, int box) const {
    const int column = operand_column(tile, box / 2 * kScaleBlock), offset = box % 2 * kBoxLines;
    return kMajor == Major::K ? weights.box(tile.group, column + offset, first)
                              : weights.box(tile.group, first + offset, column);
  }
};

template <typename Product>
void multiply_fp8(const Call& call) {
  const Product product{Product::of(call)};
  launch(call, product, tile_rows(call, call["rows.values"], count_column_tiles(product.epilogue)));
}

}  // namespace jax_ep::gemm
