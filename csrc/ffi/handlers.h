// The XLA custom calls. jax_ep/_backends is their only caller.
#pragma once

#include <map>
#include <string>

namespace jax_ep {

// From each call's target name to its XLA_FFI_Handler.
std::map<std::string, void*> ffi_handlers();

}  // namespace jax_ep
