// The products of 16-bit operands. Each warp group has 64 rows of the tile, and all of its columns.
#include "csrc/gemm/epilogue/activation.cuh"
#include "csrc/gemm/epilogue/store.cuh"
#include "csrc/gemm/sm90/drain.cuh"

namespace jax_ep::gemm {
namespace {

constexpr int kValueBytes = 2;

// The weights are [L, depth, columns] if kMajor is MN, and else [L, columns, depth].
template <Major kMajor>
struct RowsByWeights {
  static constexpr Major kLeft = Major::K, kRight = kMajor;
  Rows rows;
  Stack weights;

  __device__ int locate(const Tile&, int first) const { return first; }
  __device__ Box left_box(const Tile& tile, int first, int box) const {
    return rows.box(tile.row + box * kBoxLines, tile.row + tile.skip, first);
  }
  __device__ Box right_box(const Tile& tile, int first, int column) const {
    return kMajor == Major::K ? weights.box(tile.group, column, first)
                              : weights.box(tile.group, first, column);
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
    return parts.find<kBoxLines>(tile.group, (first - tile.first) / kBoxLines);
  }
  __device__ Box left_box(const Tile& tile, PartBounds::Step at, int box) const {
    return left[at.part].box(at.row, at.begin, tile.row + box * kBoxLines);
  }
  __device__ Box right_box(const Tile&, PartBounds::Step at, int column) const {
    return right[at.part].box(at.row, at.begin, column);
  }
};

template <typename Operands, typename Epilogue, typename T = typename Epilogue::Value>
struct Product {
  static constexpr int kStepDepth = kBoxLines;
  static constexpr int kProducerRegisters = 56;
  using Staged = typename Drain<Epilogue>::Staged;
  using Scratch = Staged[kConsumerWarps];
  using Memory = Shared<Scratch>;
  using Instruction =
      std::conditional_t<std::is_same_v<T, half>,
                         gmma::MMA_64x256x16_F32F16F16_SS<Operands::kLeft, Operands::kRight>,
                         gmma::MMA_64x256x16_F32BF16BF16_SS<Operands::kLeft, Operands::kRight>>;
  struct NoScales {};

  Operands operands;
  Epilogue epilogue;

  __device__ NoScales load_scales(const Tile&, int) const { return {}; }
  __device__ static void publish(NoScales, Scratch&, int) {}
  __device__ auto locate(const Tile& tile, int first) const { return operands.locate(tile, first); }
  __device__ Box left_box(const Tile& tile, auto at, int box) const {
    return operands.left_box(tile, at, box);
  }
  __device__ Box right_box(const Tile& tile, auto at, int box) const {
    const int column = tile.column_tile * kTileColumns + box * kBoxLines;
    return operands.right_box(tile, at, Staged::operand_column(epilogue, column));
  }

  __device__ void consume(Memory& shared) const {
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
      // The warp groups drain at even intervals and by turns, so that one is always multiplying.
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

  __device__ static void start_step(float (&sums)[kSumsPerThread],
                                    const typename Memory::Stage& stage, int box, bool adds) {
    const Operand<Operands::kLeft> left(stage.left[box]);
    const Operand<Operands::kRight> right(stage.right);
    start_slices<Instruction>(sums, adds, left, right);
  }
};

template <Major kMajor, typename Epilogue>
void multiply(const Call& call) {
  const auto epilogue = Epilogue::of(call);
  const RowsByWeights<kMajor> operands{{call["rows"], kValueBytes},
                                       {call.joined("weights"), kValueBytes}};
  launch(call, Product<RowsByWeights<kMajor>, Epilogue>{operands, epilogue},
         tile_rows(call, call["rows"], count_column_tiles(epilogue)));
}

template <typename T, typename Result>
void multiply_outer(const Call& call) {
  const Product<RowsByRows, Store<Result>, T> product{
      {{call["left"], kValueBytes}, {call["right"], kValueBytes}}, Store<Result>::of(call)};
  launch(call, product,
         tile_outer_products(call, call["left"].size(0), count_column_tiles(product.epilogue)));
}

template <typename T, typename Result>
void multiply_outer_parts(const Call& call) {
  Product<PartsByParts, Store<Result>, T> product{{.parts = part_bounds(call)},
                                                  Store<Result>::of(call)};
  for (int i = 0; i < product.operands.parts.count; ++i) {
    product.operands.left[i] = {call["left." + std::to_string(i)], kValueBytes};
    product.operands.right[i] = {call["right." + std::to_string(i)], kValueBytes};
  }
  launch(call, product,
         tile_outer_products(call, INT32_MAX - kBoxLines, count_column_tiles(product.epilogue)));
}

template <typename T>
bool register_products() {
  using enum Major;
  return register_kernels<T>(kHopper,
                             {
                                 {"multiply", multiply<MN, Store<T>>},
                                 {"multiply_transposed", multiply<K, Store<T>>},
                                 {"multiply_outer", multiply_outer<T, T>},
                                 {"multiply_outer_unrounded", multiply_outer<T, float>},
                                 {"multiply_outer_parts", multiply_outer_parts<T, T>},
                                 {"multiply_outer_parts_unrounded", multiply_outer_parts<T, float>},
                                 {"activate", multiply<MN, Activate<T, 2>>},
                                 {"activate_ungated", multiply<MN, Activate<T, 1>>},
                                 {"down_backward", multiply<K, ActivationBackward<T, 2>>},
                                 {"down_backward_ungated", multiply<K, ActivationBackward<T, 1>>},
                             });
}

const bool kRegistered = register_products<nv_bfloat16>() && register_products<half>();

}  // namespace
}  // namespace jax_ep::gemm
