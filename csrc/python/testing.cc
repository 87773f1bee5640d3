// jax_ep._cuda.testing.
#include "csrc/python/testing.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include "csrc/testing/test_rig.h"

namespace jax_ep::testing {

namespace nb = nanobind;
using namespace nb::literals;

void bind(nb::module_ m) {
  nb::class_<Simulation>(m, "Simulation")
      .def(nb::init<bool, uint64_t, double, int, int>(), "hostile"_a, "latency_ns"_a,
           "ns_per_byte"_a, "slow_peer"_a, "queues"_a);
  nb::class_<Traffic>(m, "Traffic")
      .def_ro("row_bytes", &Traffic::row_bytes)
      .def_ro("control_bytes", &Traffic::control_bytes)
      .def_ro("messages", &Traffic::messages);
  nb::class_<SmPartition>(m, "SmPartition")
      .def(nb::init<int, int, int>(), "device"_a, "index"_a, "count"_a)
      .def_prop_ro("num_sms", &SmPartition::num_sms);
  nb::class_<TestRig, Rig>(m, "TestRig")
      .def(nb::init<int, int, std::optional<Simulation>, std::shared_ptr<SmPartition>, uint64_t>(),
           "device"_a, "num_ranks"_a, "simulation"_a.none(), "partition"_a.none(), "calls_made"_a)
      .def_prop_ro("launched", &TestRig::launched)
      .def_prop_ro("recorded", &TestRig::recorded)
      .def("traffic", &TestRig::traffic, nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace jax_ep::testing
