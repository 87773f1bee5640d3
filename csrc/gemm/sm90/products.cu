// The products of 16-bit operands. Each warp group has 64 rows of the tile, and all of its columns.
#include "csrc/gemm/epilogue/activation.cuh"
#include "csrc/gemm/epilogue/store.cuh"
#include "csrc/gemm/sm90/bulk_drain.cuh"

namespace jax_ep::gemm {
namespace {

constexpr int kValueBytes = 2;

// The weights are [L, depth, columns] if kMajor is MN, and else [L, columns, depth].
template <Major kMajor>
struct RowsByWeights {
  static constexpr Major kLeft = Major::K, kRight = kMajor;
  Rows rows;
  Stack weights;
  Matrices bias{};  // [L, 1, depth]. In the backward pass, it is a column after all the others.
  int bias_column = -1;

  __device__ int locate(const Tile&, int first) const { return first; }
  __device__ Box left_box(const Tile& tile, int first, int box) const {
    return rows.box(tile.row + box * kBoxLines, tile.row + tile.skip, first);
  }
  __device__ Box right_box(const Tile& tile, int first, int column) const {
    if (kMajor == Major::MN) return weights.box(tile.group, first, column);
    if (column == bias_column) return bias.box(tile.group, 0, first);
    return weights.box(tile.group, column, first);
  }
};

// The left operand of the weights' gradient. If the call has "factors", a box follows the rows'
// columns, and has each row's factor in its last column. That gives the bias's gradient.
class RowsAndFactors {
 public:
  RowsAndFactors() = default;
  RowsAndFactors(const Call& call, const std::string& part)
      : rows_(call["left" + part], kValueBytes), columns_(call["left" + part].size(1)) {
    if (const Array factors = call.optional("factors" + part); factors.data)
      factors_ = {factors, kValueBytes};
  }

  __device__ Box box(int row, int begin, int column) const {
    if (column < columns_) return rows_.box(row, begin, column);
    return factors_.box(row, begin, kVectorBytes / kValueBytes - kBoxLines);
  }

 private:
  Rows rows_;
  Rows factors_{};
  int columns_;
};

struct RowsByRows {
  static constexpr Major kLeft = Major::MN, kRight = Major::MN;
  RowsAndFactors left;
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
  RowsAndFactors left[kMaxLayerParts];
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
  struct Scratch {
    Staged staged[kConsumerWarps];
    std::byte overhang[kWarpRows * kLineBytes];  // For a box of `ResultRows` that begins late.
  };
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
    using Layout = std::remove_extent_t<Staged>;
    return operands.right_box(tile, at, Layout::operand_column(epilogue, column));
  }

  __device__ void consume(Memory& shared) const {
    const int box = this_warp() / kGroupWarps;
    Steps steps(shared);
    Drain<Epilogue> drain(epilogue, shared.scratch.staged[this_warp()]);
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
Product<RowsByWeights<kMajor>, Epilogue> rows_by_weights(const Call& call) {
  return {{{call["rows"], kValueBytes}, {call.joined("weights"), kValueBytes}}, Epilogue::of(call)};
}

template <Major kMajor, typename Epilogue>
void multiply(const Call& call) {
  const auto product = rows_by_weights<kMajor, Epilogue>(call);
  launch(call, product, tile_rows(call, call["rows"], count_column_tiles(product.epilogue)));
}

template <typename T, int kHalves>
void down_backward_biased(const Call& call) {
  auto product = rows_by_weights<Major::K, ActivationBackward<T, kHalves>>(call);
  const int column = round_up(product.epilogue.width, kBoxLines);
  product.operands.bias = {call["down_bias"], kValueBytes};
  product.operands.bias_column = product.epilogue.bias_column = column;
  launch(call, product, tile_rows(call, call["rows"], column / kTileColumns + 1));
}

template <typename T>
void multiply_with_any_bias(const Call& call) {
  if (call.optional("bias.values").data) return multiply<Major::MN, Store<T>>(call);
  multiply<Major::MN, BulkStore<T>>(call);
}

template <typename T, typename Result, typename Operands>
void launch_outer(const Call& call, const Operands& operands, int num_rows) {
  const Product<Operands, BulkStore<Result>, T> product{operands, BulkStore<Result>::of(call)};
  Tiling tiling = tile_outer_products(call, num_rows, count_column_tiles(product.epilogue));
  if (call.optional("d_bias").data) tiling.left_columns += kBoxLines;
  launch(call, product, tiling);
}

template <typename T, typename Result>
void multiply_outer(const Call& call) {
  const RowsByRows operands{{call, ""}, {call["right"], kValueBytes}};
  launch_outer<T, Result>(call, operands, call["left"].size(0));
}

template <typename T, typename Result>
void multiply_outer_parts(const Call& call) {
  PartsByParts operands{.parts = part_bounds(call)};
  for (int i = 0; i < operands.parts.count; ++i) {
    const std::string part = "." + std::to_string(i);
    operands.left[i] = {call, part};
    operands.right[i] = {call["right" + part], kValueBytes};
  }
  launch_outer<T, Result>(call, operands, INT32_MAX - kBoxLines);
}

template <typename T>
bool register_products() {
  using enum Major;
  return register_kernels<T>(
      kHopper, {
                   {"multiply", multiply_with_any_bias<T>},
                   {"multiply_transposed", multiply<K, BulkStore<T>>},
                   {"multiply_outer", multiply_outer<T, T>},
                   {"multiply_outer_biased", multiply_outer<T, T>},
                   {"multiply_outer_unrounded", multiply_outer<T, float>},
                   {"multiply_outer_biased_unrounded", multiply_outer<T, float>},
                   {"multiply_outer_parts", multiply_outer_parts<T, T>},
                   {"multiply_outer_biased_parts", multiply_outer_parts<T, T>},
                   {"multiply_outer_parts_unrounded", multiply_outer_parts<T, float>},
                   {"multiply_outer_biased_parts_unrounded", multiply_outer_parts<T, float>},
                   {"activate", multiply<MN, Activate<T, 2>>},
                   {"activate_ungated", multiply<MN, Activate<T, 1>>},
                   {"down_backward", multiply<K, ActivationBackward<T, 2>>},
                   {"down_backward_ungated", multiply<K, ActivationBackward<T, 1>>},
                   {"down_backward_biased", down_backward_biased<T, 2>},
                   {"down_backward_biased_ungated", down_backward_biased<T, 1>},
               });
}

const bool kRegistered = register_products<nv_bfloat16>() && register_products<half>();

}  // namespace
}  // namespace jax_ep::gemm
