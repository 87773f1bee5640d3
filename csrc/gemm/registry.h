// The kernels of this build. Each architecture's files register their own as the module loads, and
// jax_ep/_experts/kernels.py chooses among them.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <initializer_list>
#include <map>
#include <string>
#include <type_traits>

#include "csrc/gemm/call.h"

namespace jax_ep::gemm {

// The compute capabilities that can run a family of kernels, with 90 for 9.0. Where two families
// have a kernel, the one that needs the later GPU is chosen.
struct Architecture {
  const char* name;
  int oldest;
  int newest;
};

inline constexpr Architecture kPortable{"portable", 80, INT32_MAX};
inline constexpr Architecture kHopper{"hopper", 90, 90};

// It only enqueues work on the call's stream, and throws if it cannot.
using Launch = void (*)(const Call&);

struct Kernel {
  Architecture architecture;
  const char* operation;
  const char* dtype;  // Of the result, or else of the only arrays in half precision.
  Launch launch;
};

// By "architecture_operation_dtype".
using Kernels = std::map<std::string, Kernel, std::less<>>;

inline Kernels& kernels() {
  static Kernels registered;
  return registered;
}

inline Launch find_kernel(std::string_view name) {
  const auto found = kernels().find(name);
  if (found != kernels().end()) return found->second.launch;
  throw std::invalid_argument("this build has no kernel " + std::string(name));
}

// Registers the kernels whose results have the type T. Its value can initialise a constant.
template <typename T>
bool register_kernels(const Architecture& architecture,
                      std::initializer_list<std::pair<const char*, Launch>> operations) {
  const char* dtype = std::is_same_v<T, float>  ? "float32"
                      : std::is_same_v<T, half> ? "float16"
                                                : "bfloat16";
  for (const auto& [operation, launch] : operations) {
    kernels().emplace(std::string(architecture.name) + "_" + operation + "_" + dtype,
                      Kernel{architecture, operation, dtype, launch});
  }
  return true;
}

}  // namespace jax_ep::gemm
