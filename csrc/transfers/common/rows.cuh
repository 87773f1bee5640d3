// What dispatch does with rows under both protocols: it loads them, perhaps as FP8, stores them in
// their places, and fills the padding between them.
#pragma once

#include "csrc/device/fp8.cuh"
#include "csrc/protocol/extent.h"
#include "csrc/transfers/common/stage.cuh"
#include "csrc/transfers/common/vector_sum.cuh"

namespace jax_ep {

// Turns the values at the start of `buffer` into FP8 there, with their scales at `scales`.
template <typename Scalar>
__device__ void quantize_in_place(std::byte* buffer, int count, float* scales, bool power_of_two) {
  constexpr int kPerLane = 16, kLanesPerBlock = kScaleBlock / kPerLane;
  constexpr int kPerPass = kPerLane * kWarpSize;
  constexpr int kMaxPasses = kMaxSlotBytes / 2 / kPerPass;
  static_assert(kMaxPasses == 2 * kLanesPerBlock);
  const int passes = ceil_div(count, kPerPass), turn = this_lane() % kLanesPerBlock;
  const auto first_of = [](int pass) { return pass * kPerPass + this_lane() * kPerLane; };
  const auto load = [&](int pass) {
    struct alignas(16) Values {
      Scalar values[kPerLane];
    } loaded = {};
    if (first_of(pass) < count)
      loaded = reinterpret_cast<Values*>(buffer)[first_of(pass) / kPerLane];
    return loaded;
  };
  if (count + this_lane() < round_up(count, kPerLane))
    reinterpret_cast<Scalar*>(buffer)[count + this_lane()] = 0.0f;
  __syncwarp();

  // Eight lanes share each FP8 block. Each keeps the scales of two passes, and so divides only
  // twice.
  uint32_t early_amax = 0, late_amax = 0;
#pragma unroll 2
  for (int pass = 0; pass < passes; ++pass) {
    const uint32_t amax = block_amax<kLanesPerBlock>(load(pass).values);
    if (pass == turn) early_amax = amax;
    if (pass == turn + kLanesPerBlock) late_amax = amax;
  }
  const float early = fp8_scale(early_amax, power_of_two),
              late = fp8_scale(late_amax, power_of_two);
  const Divisor by_early(early), by_late(late);

#pragma unroll 1
  for (int pass = 0; pass < passes; ++pass) {
    const int first = first_of(pass);
    const auto loaded = load(pass);
    const Divisor divisor = of_lane(pass < kLanesPerBlock ? by_early : by_late,
                                    this_lane() - turn + pass % kLanesPerBlock);
    const auto packed = to_fp8(loaded.values, divisor);
    __syncwarp();  // Every lane has read what this overwrites.
    if (first < count) reinterpret_cast<Fp8Vector<kPerLane>*>(buffer)[first / kPerLane] = packed;
  }

  // The scales are written last, since they overwrite input values.
  constexpr int kBlocksPerPass = kWarpSize / kLanesPerBlock;
  const int block = turn * kBlocksPerPass + this_lane() / kLanesPerBlock;
  if (block * kScaleBlock < count) scales[block] = early;
  if ((block + kWarpSize) * kScaleBlock < count) scales[block + kWarpSize] = late;
}

__device__ inline void quantize(std::byte* buffer, const PackedRow& packed) {
  const Quantized& source = packed.quantized;
  float* scales = reinterpret_cast<float*>(buffer + packed.fields[1].offset);
  with_scalar(source.element, [&]<typename Scalar>(Scalar) {
    quantize_in_place<Scalar>(buffer, source.count, scales, source.power_of_two);
  });
}

// Starts to load a token into the stage, in the format in which it travels.
__device__ inline void load_token(Stage& stage, const PackedRow& packed, int token) {
  const Quantized& source = packed.quantized;
  if (source.count == 0) {
    for (const Columns& columns : packed) stage.load_row(columns, token);
    return;
  }
  stage.load_row(source.columns(), token);
  stage.await_loads();
  quantize(stage.buffer(), packed);
  ptx::fence_shared_proxy();  // A bulk store reads it next.
  __syncwarp();
}

__device__ inline void store_row(Stage& stage, const PackedRow& packed, int row) {
  for (const Columns& columns : packed) stage.store_row(columns, row);
}

// The whole warp calls `visit(row)` for each of a token's rows. `last` is at `index` in `incoming`.
template <typename Incoming, typename Visit>
__device__ void for_each_row(const Incoming* incoming, const Incoming& last, int index,
                             Visit visit) {
  deal(
      incoming, {index + 1 - last.closes, index + 1}, Team{},
      [](const Incoming& entry) { return entry.row >= 0; },
      [&](const Incoming& entry, int) { visit(entry.row); });
}

// The team's warps set every word of the output in `rows`.
__device__ inline void fill_rows(const Columns& columns, Range rows, uint32_t value, Team team) {
  // Row r goes to member r % size, so that many short ranges still spread over the team.
  const int skip = (team.member + team.size - rows.begin % team.size) % team.size;
  for (int row = rows.begin + skip; row < rows.end; row += team.size) {
    fill_by_lanes(columns.output(row), value, columns.bytes);
  }
}

// Calls `visit(rows)` in every warp, for each range of padding rows.
template <typename Visit>
__device__ void for_each_padding(const Extent* extents, int local, bool with_tail, Visit visit) {
  const auto padding = [&](const Extent& extent) {
    return Range{extent.filled, with_tail ? extent.end : extent.padded};
  };
  deal(
      extents, {0, local}, Team{}, [&](const Extent& extent) { return padding(extent).size() > 0; },
      [&](const Extent& extent, int) { visit(padding(extent)); });
}

// Every warp of the grid takes part.
__device__ inline void pad(const PackedRow& packed, const Extent* extents, int local,
                           bool with_tail) {
  for_each_padding(extents, local, with_tail, [&](Range rows) {
    for (const Columns& columns : packed)
      fill_rows(columns, rows, columns.padding, all_warps_of_grid());
  });
}

__device__ inline void pad(float* weights, const Extent* extents, int local) {
  for_each_padding(extents, local, true, [&](Range rows) {
    for_each_by_threads_of_grid(rows, [&](int row) { weights[row] = 0; });
  });
}

// All bits set: a NaN in float32, float16, bfloat16 and FP8.
inline constexpr uint32_t kPoison = ~0u;

// A block that fails poisons the whole result, since it cannot know which rows the others lack.
__device__ inline void poison(const PackedRow& packed, int rows) {
  for (const Columns& columns : packed)
    fill_rows(columns, {0, rows}, kPoison, all_warps_of_block());
}

__device__ inline void poison(float* weights, int size) {
  for_each_by_threads({0, size}, [&](int i) { weights[i] = __uint_as_float(kPoison); });
}

inline Signature signature_of(const LaunchContext& context, const DispatchOp&,
                              const PackedRow& packed) {
  return packed.signature(Operation::kDispatch, context.num_tokens, context.num_rows, 0);
}

inline Signature signature_of(const LaunchContext& context, const CombineOp& op,
                              const PackedRow& packed) {
  return packed.signature(Operation::kCombine, context.num_tokens, context.num_rows,
                          2 * int(op.element) + op.weights_by_token);
}

inline Signature signature_of(const LaunchContext& context, const WeightsOp& op) {
  return sign(op.collects ? Operation::kCollectWeights : Operation::kDispatchWeights,
              context.num_tokens, {context.num_rows});
}

}  // namespace jax_ep
