// The passes that give training's FP8 products their operands. Each reads its input once.
#include "csrc/gemm/epilogue/activation.cuh"
#include "csrc/gemm/registry.h"
#include "csrc/gemm/sm90/squares.cuh"
#include "csrc/runtime/device.h"

namespace jax_ep::gemm {
namespace {

// A block for each square, where `count` rows of squares are `width` values wide.
template <typename... Parameters>
void launch(const Call& call, void (*kernel)(Parameters...), int64_t count, int width,
            std::type_identity_t<Parameters>... arguments) {
  const int64_t blocks = count * ceil_div(width, kScaleBlock);
  if (blocks >= INT32_MAX) throw std::invalid_argument("an array has over 2^31 blocks of FP8");
  kernel<<<blocks, kSquareThreads, 0, call.stream>>>(arguments...);
  check(cudaGetLastError(), "round an operand to FP8");
}

struct SquareIndex {
  int down;
  int column;

  __device__ explicit SquareIndex(int width)
      : down(blockIdx.x / ceil_div(width, kScaleBlock)),
        column(blockIdx.x % ceil_div(width, kScaleBlock) * kScaleBlock) {}
};

struct RoundedWeights {
  uint8_t* values;  // The plain ones are null if the call does not want them.
  float* scales;
};

// With the bits of `quantize_weights` in jax_ep/_core/fp8.py.
template <typename T>
__global__ __launch_bounds__(kSquareThreads,
                             2) void round_weights_kernel(const T* weights, int height, int width,
                                                          RoundedWeights plain,
                                                          RoundedWeights transposed) {
  const SquareIndex index(width);
  const int high = ceil_div(height, kScaleBlock), wide = ceil_div(width, kScaleBlock);
  const int64_t group = index.down / high, first = group * height * width;
  const Square square{index.down % high * kScaleBlock, height, index.column, width};
  Patch patch;
  square.load(patch, weights + first);

  __shared__ uint32_t amaxes[kSquareWarps];
  const float own =
      amax_along_patch([&](int i) { return amax_along_patch([&](int j) { return patch[i][j]; }); });
  amaxes[threadIdx.x / kWarpSize] = __reduce_max_sync(kAllLanes, __float_as_uint(own));
  __syncthreads();
  uint32_t amax = __float_as_uint(kSmallestAmax);
  for (const uint32_t each : amaxes) amax = max(amax, each);
  const float scale = __fmul_rn(__uint_as_float(amax), 1 / kLargestFp8);
  if (threadIdx.x == 0) {
    if (plain.values) plain.scales[blockIdx.x] = scale;
    transposed.scales[(group * wide + square.column / kScaleBlock) * high + index.down % high] =
        scale;
  }

  PatchLine factors;
  const float reciprocal = __frcp_rn(scale);
  along_patch([&](int i) {
    factors[i] = reciprocal;
    if (plain.values) square.store_row(patch, i, reciprocal, plain.values + first);
  });
  uint8_t* corner = transposed.values + first + int64_t{square.column} * height + square.row;
  store_transposed(patch, factors, square, corner, height, height - square.row);
}

template <typename T>
void round_weights(const Call& call) {
  const Array weights = call["weights"];
  const int height = weights.size(1), width = weights.size(2);
  launch(call, round_weights_kernel<T>, int64_t{weights.size(0)} * ceil_div(height, kScaleBlock),
         width, weights, height, width,
         {call.optional("plain.values"), call.optional("plain.scales")},
         {call["transposed.values"], call["transposed.scales"]});
}

template <typename T>
struct PlainRows {
  const T* values;

  __device__ void load(Patch& patch, const Square& square) const { square.load(patch, values); }
};

struct Fp8Rows {
  const uint8_t* values;
  const float* scales;

  __device__ void load(Patch& patch, const Square& square) const {
    uint2 bytes[kPatchSide] = {};
    PatchLine factors = {};
    along_patch([&](int i) {
      if (!square.has(i)) return;
      bytes[i] = __ldg(reinterpret_cast<const uint2*>(values + square.offset(i)));
      factors[i] = __ldg(scales + square.scale_offset(i));
    });
    along_patch(
        [&](int i) { from_fp8(bits_as<Fp8Vector<kPatchSide>>(bytes[i]), factors[i], patch[i]); });
  }
};

template <typename Source>
__global__ __launch_bounds__(kSquareThreads, 3) void round_columns_kernel(RowBlocks blocks,
                                                                          Source rows, int width,
                                                                          RoundedColumns columns) {
  const auto [block, column] = SquareIndex(width);
  const Square square = blocks.square(block, column, width);
  if (!blocks.exists(block)) return;
  Patch patch;
  rows.load(patch, square);
  columns.store(patch, square, int64_t{block} * width + column);
}

template <typename T>
void round_columns(const Call& call) {
  const auto from = [&]<typename Source>(Source rows) {
    const auto blocks = RowBlocks::of(call);
    const int width = call["columns.values"].size(1);
    launch(call, round_columns_kernel<Source>, blocks.count, width, blocks, rows, width,
           RoundedColumns::of(call, "columns"));
  };
  if (const T* rows = call.optional("rows")) return from(PlainRows<T>{rows});
  from(Fp8Rows{call["rows.values"], call["rows.scales"]});
}

struct RoundedGradients {
  RoundedColumns inner;
  RoundedRows by_rows;  // Both of the preactivation's gradient.
  RoundedColumns by_columns;
};

// As an epilogue, this would stall the tensor cores, and could not reach down a column. It can
// round by rows only if no block of scales straddles the two halves.
template <typename T, int kHalves>
__global__ __launch_bounds__(kSquareThreads, 1) void activation_backward_kernel(
    RowBlocks blocks, const T* d_inner,
    const __grid_constant__ ActivationBackward<T, kHalves> activation, RoundedGradients results) {
  const int width = activation.width;
  const auto [block, column] = SquareIndex(width);
  const Square square = blocks.square(block, column, width);
  if (!blocks.exists(block)) return;

  // The results take the places of the inputs.
  Halves<T, kHalves> outer[kPatchSide] = {};
  Vector<T> inner[kPatchSide] = {};
  PatchLine weights = {};
  along_patch([&](int i) {
    if (!square.has(i)) return;
    outer[i] =
        outer[i].load(activation.preactivation, square.own_row(i), square.own_column(), width);
    inner[i] = Vector<T>::load(d_inner + square.offset(i));
    weights[i] = __ldg(activation.routing_weights + square.own_row(i));
  });
  along_patch([&](int i) {
    const Place at{blocks.group(block), square.own_row(i), square.own_column(), square.has(i)};
    float term = 0;
    if (square.has(i)) {
      term = activation.differentiate(at, weights[i], outer[i], inner[i]);
      if (T* unrounded = activation.d_preactivation)
        outer[i].store(unrounded, at.row, at.column, width);
    }
    activation.store_term(at, term);
  });

  Patch patch;
  const auto widen = [&](auto vector) {
    along_patch([&](int i) { along_patch([&](int j) { patch[i][j] = vector(i)[j]; }); });
  };
  widen([&](int i) { return inner[i]; });
  results.inner.store(patch, square, int64_t{block} * width + column);
#pragma unroll
  for (int half = 0; half < kHalves; ++half) {
    widen([&](int i) { return outer[i][half]; });
    const Square own{square.row, square.end, column + half * width, kHalves * width};
    if (results.by_rows.values) results.by_rows.store(patch, own);
    results.by_columns.store(patch, square, int64_t{block} * own.width + own.column);
  }
}

template <typename T, int kHalves>
void activation_backward(const Call& call) {
  const auto blocks = RowBlocks::of(call);
  const auto activation = ActivationBackward<T, kHalves>::of(call);
  launch(call, activation_backward_kernel<T, kHalves>, blocks.count, activation.width, blocks,
         call["d_inner"], activation,
         {RoundedColumns::of(call, "inner"), RoundedRows::of(call, "rounded.rows"),
          RoundedColumns::of(call, "rounded.columns")});
}

template <typename T>
bool register_passes() {
  return register_kernels<T>(kHopper,
                             {
                                 {"round_weights", round_weights<T>},
                                 {"round_columns", round_columns<T>},
                                 {"activation_backward", activation_backward<T, 2>},
                                 {"activation_backward_ungated", activation_backward<T, 1>},
                             });
}

const bool kRegistered =
    register_passes<nv_bfloat16>() && register_passes<half>() &&
    register_kernels<float>(kHopper, {{"round_weights", round_weights<float>}});

}  // namespace
}  // namespace jax_ep::gemm
