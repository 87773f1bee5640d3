#pragma once

#include <nanobind/nanobind.h>

namespace jax_ep::testing {

// `Rig` must be bound first.
void bind(nanobind::module_ m);

}  // namespace jax_ep::testing
