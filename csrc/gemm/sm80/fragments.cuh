// A warp's tensor-core product, in the instructions that all GPUs since Ampere have. They are
// assembly so that this path builds without CUTLASS, and since `wmma` loads bfloat16 word by word.
#pragma once

#include <type_traits>

#include "csrc/device/ptx.cuh"
#include "csrc/device/vector.cuh"

namespace jax_ep::gemm {

inline constexpr int kFragmentSide = 16;
template <typename T>
inline constexpr int kVector = Vector<T>::kSize;
template <typename T>
inline constexpr int kFragmentDepth = 2 * kVector<T>;

enum class Factor { kLeft, kRight };

// 16 rows of the left factor or 16 columns of the right one, two vectors deep.
template <typename T, Factor kFactor>
struct Fragment {
  uint32_t words[4];

  // Each word has a quarter, in the order of the registers that an instruction takes.
  __device__ static int side_of(int word) {
    return (kFactor == Factor::kLeft ? word % 2 : word / 2) * 8;
  }
  __device__ static int depth_of(int word) {
    return (kFactor == Factor::kLeft ? word / 2 : word % 2) * kVector<T>;
  }

  __device__ static Fragment along_depth(const T* corner, int stride) {
    const int lane = this_lane();
    const T* line = corner + (side_of(lane / 8) + lane % 8) * stride + depth_of(lane / 8);
    Fragment loaded;
    auto& [a, b, c, d] = loaded.words;
    asm volatile("ldmatrix.sync.aligned.x4.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(a), "=r"(b), "=r"(c), "=r"(d)
                 : "r"(ptx::shared_address(line))
                 : "memory");
    return loaded.rounded();
  }

  __device__ static Fragment across_depth(const T* corner, int stride) {
    const int lane = this_lane();
    Fragment loaded;
    if constexpr (std::is_same_v<T, float>) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        loaded.words[i] =
            __float_as_uint(corner[(depth_of(i) + lane % 4) * stride + side_of(i) + lane / 4]);
    } else {
      const T* line = corner + (depth_of(lane / 8) + lane % 8) * stride + side_of(lane / 8);
      auto& [a, b, c, d] = loaded.words;
      asm volatile("ldmatrix.sync.aligned.x4.trans.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(a), "=r"(b), "=r"(c), "=r"(d)
                   : "r"(ptx::shared_address(line))
                   : "memory");
    }
    return loaded.rounded();
  }

  // The tensor cores would cut a float's last bits off.
  __device__ Fragment rounded() {
    if constexpr (std::is_same_v<T, float>) {
#pragma unroll
      for (uint32_t& word : words)
        asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(__uint_as_float(word)));
    }
    return *this;
  }
};

#define JAX_EP_MMA(shape, type)                                                         \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type                           \
      ".f32"                                                                            \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                      \
      : "r"(rows.words[0]), "r"(rows.words[1]), "r"(rows.words[2]), "r"(rows.words[3]), \
        "r"(columns.words[2 * i]), "r"(columns.words[2 * i + 1]))

// 16 by 16.
struct Sums {
  float halves[2][4];

  template <typename T>
  __device__ void add_product(const Fragment<T, Factor::kLeft>& rows,
                              const Fragment<T, Factor::kRight>& columns) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      float* sums = halves[i];
      if constexpr (std::is_same_v<T, nv_bfloat16>) JAX_EP_MMA("m16n8k16", "bf16");
      if constexpr (std::is_same_v<T, half>) JAX_EP_MMA("m16n8k16", "f16");
      if constexpr (std::is_same_v<T, float>) JAX_EP_MMA("m16n8k8", "tf32");
    }
  }

  // Calls `visit(row, column, sum, the next column's sum)` for this lane's sums.
  template <typename Visit>
  __device__ void for_each_pair(Visit visit) const {
    const int lane = this_lane();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* pair = &halves[i / 2][i % 2 * 2];
      visit(i % 2 * 8 + lane / 4, i / 2 * 8 + lane % 4 * 2, pair[0], pair[1]);
    }
  }
};

#undef JAX_EP_MMA

}  // namespace jax_ep::gemm
