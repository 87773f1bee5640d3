// The backward pass of a weighted combine, on the token that a dispatch has in a stage's buffer.
#pragma once

#include "csrc/transfers/common/stage.cuh"
#include "csrc/transfers/common/vector_sum.cuh"

namespace jax_ep::throughput {

// Writes `weight * token` to `to`, and returns this lane's share of `dot(token, other)`.
template <typename Scalar, typename Word>
__device__ float scale_and_dot(const Word* token, const Word* other, Word* to, int words,
                               float weight) {
  constexpr int kInFlight = sizeof(Word) == kVectorBytes ? 7 : 1;
  struct Values {
    Scalar each[sizeof(Word) / sizeof(Scalar)];
  };
  float dot = 0;
#pragma unroll 1
  for (int base = 0; base < words; base += kInFlight * kWarpSize) {
    const int first = base + this_lane();
    Word loaded[kInFlight];
#pragma unroll
    for (int i = 0, at = first; i < kInFlight; ++i, at += kWarpSize)
      loaded[i] = other && at < words ? __ldcs(other + at) : Word{};
    __syncwarp();  // Without this, the compiler delays each load until its use.
#pragma unroll
    for (int i = 0, at = first; i < kInFlight; ++i, at += kWarpSize) {
      if (at >= words) break;
      Values values = bits_as<Values>(token[at]);
      const Values others = bits_as<Values>(loaded[i]);
#pragma unroll
      for (int j = 0; j < std::size(values.each); ++j) {
        dot = fmaf(values.each[j], others.each[j], dot);
        values.each[j] = weight * float(values.each[j]);
      }
      __stcs(to + at, bits_as<Word>(values));
    }
  }
  return dot;
}

// The whole warp calls this, once the stage holds the token.
__device__ inline void store_scaled(const Stage& stage, const Columns& columns,
                                    const Scaling& scaling, int row) {
  std::byte* to = columns.output(row);
  const std::byte* other = scaling.rows ? scaling.rows + row * columns.stride : nullptr;
  const float weight = scaling.weights[row];
  float dot;
  with_scalar(scaling.element, [&]<typename Scalar>(Scalar) {
    const auto in_words = [&]<typename Word>(Word) {
      dot = scale_and_dot<Scalar>(reinterpret_cast<const Word*>(stage.buffer()),
                                  reinterpret_cast<const Word*>(other), reinterpret_cast<Word*>(to),
                                  int(columns.bytes) / sizeof(Word), weight);
    };
    aligned(to, columns.bytes) && aligned(other, 0) ? in_words(uint4{}) : in_words(Scalar{});
  });
  dot = reduce_over_lanes<kWarpSize>(dot, [](float a, float b) { return a + b; });
  if (other && this_lane() == 0) scaling.dots[row] = scaling.adds ? scaling.dots[row] + dot : dot;
}

}  // namespace jax_ep::throughput
