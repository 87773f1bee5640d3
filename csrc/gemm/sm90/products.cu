// The products of 16-bit operands. Each warp group has 64 rows of the tile, and all of its columns.
#include "csrc/gemm/sm90/epilogues.cuh"
#include "csrc/gemm/sm90/tensor_cores.cuh"

namespace jax_ep::gemm {
namespace {

// The right operand's layout is kMajor. [L, depth, width] is MN, and its transpose K.
template <Major kMajor>
struct RowsByKernels {
  static constexpr Major kLeft = Major::K, kRight = kMajor;
  Rows rows;
  Stack kernels;

  __device__ int locate(const Tile&, int first) const { return first; }
  __device__ Box left_box(const Tile& tile, int first, int box) const {
    return rows.box(tile.row + box * kBoxLines, tile.row + tile.skip, first);
  }
  __device__ Box right_box(const Tile& tile, int first, int column) const {
    return kMajor == Major::K ? kernels.box(tile.group, column, first)
                              : kernels.box(tile.group, first, column);
  }
};

struct RowsByRows {
  static constexpr Major kLeft = Major::MN, kRight = Major::MN;
  Rows left;
  Rows right;

  // The first step is the short one.
  __device__ int locate(const Tile& tile, int first) const {
    return tile.end - tile.steps(kBoxLines) * kBoxLines + first - tile.first;
  }
  __device__ Box left_box(const Tile& tile, int row, int box) const {
    return left.box(row, tile.first, tile.row + box * kBoxLines);
  }
  __device__ Box right_box(const Tile& tile, int row, int column) const {
    return right.box(row, tile.first, column);
  }
};

struct PartsByParts {
  static constexpr Major kLeft = Major::MN, kRight = Major::MN;
  Rows left[kMaxLayerParts];
  Rows right[kMaxLayerParts];
  PartBounds parts;

  __device__ PartBounds::Step locate(const Tile& tile, int first) const {
    return parts.find(tile.group, (first - tile.first) / kBoxLines);
  }
  __device__ Box left_box(const Tile& tile, PartBounds::Step at, int box) const {
    return left[at.part].box(at.row, at.begin, tile.row + box * kBoxLines);
  }
  __device__ Box right_box(const Tile&, PartBounds::Step at, int column) const {
    return right[at.part].box(at.row, at.begin, column);
  }
};

template <typename Operands, typename Epilogue>
struct Product {
  static constexpr int kStepDepth = kBoxLines;
  static constexpr int kProducerRegisters = 56;
  using Scratch = HalfTile[kConsumerWarps];
  using Instruction =
      std::conditional_t<std::is_same_v<typename Epilogue::Value, half>,
                         gmma::MMA_64x256x16_F32F16F16_SS<Operands::kLeft, Operands::kRight>,
                         gmma::MMA_64x256x16_F32BF16BF16_SS<Operands::kLeft, Operands::kRight>>;
  struct NoScales {
    __device__ void store(Scratch&, int) const {}
  };

  Operands operands;
  Epilogue epilogue;

  __device__ NoScales load_scales(const Tile&, int) const { return {}; }
  __device__ auto locate(const Tile& tile, int first) const { return operands.locate(tile, first); }
  __device__ Box left_box(const Tile& tile, auto at, int box) const {
    return operands.left_box(tile, at, box);
  }
  __device__ Box right_box(const Tile& tile, auto at, int box) const {
    return operands.right_box(tile, at, epilogue.box_column(tile.column_tile, box));
  }

  __device__ void consume(Shared<Scratch>& shared) const {
    const int box = this_warp() / kGroupWarps;
    Steps steps(shared);
    Drain<Epilogue> drain(epilogue, shared.scratch[this_warp()]);
    float sums[kSumsPerThread];
    for (Tile tile; (tile = steps.next_tile()).exists();) {
      const int count = uniform(tile.steps(kStepDepth));
      if (uniform(tile.skip) >= (box + 1) * kBoxLines) {
        steps.skip(count);
        continue;
      }
      // Evenly and by turns, so that loads have time and one warp group is always multiplying.
      const int period = max(count / drain.kAdvances, 1);
      for (int step = 0, due = box * period / 2 + (period - 1) / 2; step < count; ++step) {
        start_step(sums, shared.stages[steps.acquire()], box, step > 0);
        cute::warpgroup_wait<1>();
        if (step > 0) steps.release(1);
        if (step < due) continue;
        drain.advance();
        due += period;
      }
      cute::warpgroup_wait<0>();
      pin(sums);
      steps.release(0);
      while (!drain.is_empty()) drain.advance();
      drain.take(sums, tile);
    }
    while (!drain.is_empty()) drain.advance();
  }

  __device__ static void start_step(float (&sums)[kSumsPerThread], const Stage& stage, int box,
                                    bool adds) {
    const Operand<Operands::kLeft> left(stage.left[box]);
    const Operand<Operands::kRight> right(stage.right);
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < kSlices; ++i)
      start_product<Instruction>(sums, adds || i > 0, left.slice(i), right.slice(i));
    cute::warpgroup_commit_batch();
  }
};

// `width` counts the kernels' columns, of which the epilogue makes kVectors into one.
template <Major kMajor, typename T, typename Epilogue>
void multiply(const Groups& groups, const T* rows, const T* kernels, int depth, int width,
              const Epilogue& epilogue, bool zero_tail = false) {
  const RowsByKernels<kMajor> operands{{rows, sizeof(T), groups.num_rows, depth},
                                       kMajor == Major::K
                                           ? Stack(kernels, sizeof(T), groups.count, width, depth)
                                           : Stack(kernels, sizeof(T), groups.count, depth, width)};
  launch(groups, Product<RowsByKernels<kMajor>, Epilogue>{operands, epilogue},
         {groups.sizes, groups.count, groups.num_rows, ceil_div(width, kTileColumns), depth, false,
          zero_tail});
}

}  // namespace

template <typename T>
void enqueue(const Groups& groups, const Multiply<T>& op) {
  const auto run = op.transposed ? multiply<Major::K, T, StoreEpilogue<T>>
                                 : multiply<Major::MN, T, StoreEpilogue<T>>;
  run(groups, op.rows, op.kernels, op.depth, op.width,
      {op.result, op.width, 0, op.bias, op.factors}, op.zero_tail);
}

template <typename T>
void enqueue(const Groups& groups, const SumOuterProducts<T>& op) {
  const Product<RowsByRows, StoreEpilogue<T>> product{
      {{op.left, sizeof(T), groups.num_rows, op.height},
       {op.right, sizeof(T), groups.num_rows, op.width}},
      {op.result, op.width, op.height}};
  launch(groups, product,
         {groups.sizes, groups.count, groups.num_rows, ceil_div(op.width, kTileColumns), op.height,
          true, false});
}

template <typename T>
void enqueue(const Groups& groups, const SumOverParts<T>& op) {
  Product<PartsByParts, StoreEpilogue<T>> product{{.parts{op.bounds, op.count}},
                                                  {op.result, op.width, op.height}};
  for (int i = 0; i < op.count; ++i) {
    const auto& [left, right, num_rows] = op.parts[i];
    product.operands.left[i] = {left, sizeof(T), num_rows, op.height};
    product.operands.right[i] = {right, sizeof(T), num_rows, op.width};
  }
  launch(groups, product,
         {groups.sizes, groups.count, INT32_MAX - kBoxLines, ceil_div(op.width, kTileColumns),
          op.height, true, false});
}

template <typename T>
void enqueue(const Groups& groups, const Activate<T>& op) {
  multiply<Major::MN>(groups, op.rows, op.gate_up, op.hidden, 2 * op.activation.width,
                      ActivateEpilogue<T>{op});
}

template <typename T>
void enqueue(const Groups& groups, const PullBack<T>& op) {
  multiply<Major::K>(groups, op.cotangent, op.down, op.hidden, op.activation.width,
                     PullBackEpilogue<T>{op, groups.num_rows});
}

template void enqueue(const Groups&, const Multiply<nv_bfloat16>&);
template void enqueue(const Groups&, const SumOuterProducts<nv_bfloat16>&);
template void enqueue(const Groups&, const SumOverParts<nv_bfloat16>&);
template void enqueue(const Groups&, const Activate<nv_bfloat16>&);
template void enqueue(const Groups&, const PullBack<nv_bfloat16>&);
template void enqueue(const Groups&, const Multiply<half>&);
template void enqueue(const Groups&, const SumOuterProducts<half>&);
template void enqueue(const Groups&, const SumOverParts<half>&);
template void enqueue(const Groups&, const Activate<half>&);
template void enqueue(const Groups&, const PullBack<half>&);

}  // namespace jax_ep::gemm
