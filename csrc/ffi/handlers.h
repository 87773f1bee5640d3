// The XLA custom calls. jax_ep/_backends is their only caller.
#pragma once

#include <map>
#include <string>
#include <utility>

namespace jax_ep {

// From each call's target name to its XLA_FFI_Handler.
std::map<std::string, void*> ffi_handlers();

// The (major, minor) version of the FFI headers that the handlers were built on.
std::pair<int, int> ffi_version();

}  // namespace jax_ep
