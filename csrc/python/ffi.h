// How a module offers its custom calls to jax_ep/_runtime/extension.py.
#pragma once

#include <nanobind/nanobind.h>

#include <map>
#include <string>

#include "xla/ffi/api/c_api.h"

namespace jax_ep {

// `handlers` leads from each call's target name to its XLA_FFI_Handler.
inline void bind_ffi(nanobind::module_& m, const std::map<std::string, void*>& handlers) {
  m.def("ffi_handlers", [handlers] {
    nanobind::dict capsules;
    for (const auto& [name, handler] : handlers)
      capsules[name.c_str()] = nanobind::capsule(handler);
    return capsules;
  });
  m.attr("ffi_version") = nanobind::make_tuple(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR);
}

}  // namespace jax_ep
