// jax_ep._gemm. Unlike jax_ep._cuda, it needs no NVSHMEM.
#include <nanobind/nanobind.h>

#include "csrc/gemm/handlers.h"
#include "xla/ffi/api/c_api.h"

NB_MODULE(_gemm, m) {
  namespace nb = nanobind;
  m.attr("ffi_version") = nb::make_tuple(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR);
  m.def("ffi_handlers", [] {
    nb::dict handlers;
    for (const auto& [name, handler] : jax_ep::gemm::ffi_handlers())
      handlers[name.c_str()] = nb::capsule(handler);
    return handlers;
  });
}
