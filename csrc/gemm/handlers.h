// The experts' XLA custom calls. jax_ep/_experts/cuda.py is their only caller.
#pragma once

#include <map>
#include <string>

namespace jax_ep::gemm {

// From each call's target name to its XLA_FFI_Handler.
std::map<std::string, void*> ffi_handlers();

}  // namespace jax_ep::gemm
