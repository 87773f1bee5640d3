// The XLA custom call of every grouped product. jax_ep/_experts/kernels.py is its only caller.
#pragma once

namespace jax_ep::gemm {

// An XLA_FFI_Handler.
void* ffi_handler();

}  // namespace jax_ep::gemm
