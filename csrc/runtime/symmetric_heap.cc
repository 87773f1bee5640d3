#include "csrc/runtime/symmetric_heap.h"

#include <nvshmem_host.h>

#include <cstring>
#include <stdexcept>
#include <tuple>

#include "csrc/runtime/device.h"

namespace jax_ep::symmetric_heap {
namespace {

void check_status(int status, const std::string& action) {
  if (status == 0) return;
  throw std::runtime_error("NVSHMEM could not " + action + " (status " + std::to_string(status) +
                           "; NVSHMEM_DEBUG=INFO says more)");
}

}  // namespace

Version built_version() {
  return {NVSHMEM_VENDOR_MAJOR_VERSION, NVSHMEM_VENDOR_MINOR_VERSION, NVSHMEM_VENDOR_PATCH_VERSION};
}

Version loaded_version() {
  Version version;
  nvshmemx_vendor_get_version_info(&version[0], &version[1], &version[2]);
  return version;
}

std::string unique_id() {
  nvshmemx_uniqueid_t id = NVSHMEMX_UNIQUEID_INITIALIZER;
  check_status(nvshmemx_get_uniqueid(&id), "make a unique id");
  return {reinterpret_cast<const char*>(&id), sizeof(id)};
}

nvshmem::DeviceState join(int device, const std::string& id, int pe, int num_pes,
                          bool needs_flush) {
  nvshmemx_uniqueid_t unique;
  if (id.size() != sizeof(unique)) throw std::invalid_argument("not an NVSHMEM unique id");
  std::memcpy(&unique, id.data(), sizeof(unique));

  const OnDevice scope(device);
  nvshmemx_init_attr_t attributes = NVSHMEMX_INIT_ATTR_INITIALIZER;
  check_status(nvshmemx_set_attr_uniqueid_args(pe, num_pes, &unique, &attributes), "take the id");
  // Unlike nvshmemx_init_attr, this returns on failure.
  check_status(nvshmemx_hostlib_init_attr(NVSHMEMX_INIT_WITH_UNIQUEID, &attributes), "start");
  // It also succeeds when no transport starts. Any other call would then repeat the collective
  // start, on the ranks that failed alone, and end the process if that fails too.
  if (nvshmemx_init_status() < NVSHMEM_STATUS_IS_INITIALIZED) {
    throw std::runtime_error("NVSHMEM could not start a transport (NVSHMEM_DEBUG=INFO says more)");
  }
  if (std::tuple(nvshmem_my_pe(), nvshmem_n_pes()) != std::tuple(pe, num_pes)) {
    throw std::runtime_error("another library started NVSHMEM with this process as PE " +
                             std::to_string(nvshmem_my_pe()) + " of " +
                             std::to_string(nvshmem_n_pes()) + ", but jax_ep needs PE " +
                             std::to_string(pe) + " of " + std::to_string(num_pes));
  }
  nvshmem::DeviceState state;
  check(nvshmem::start_device_side(needs_flush, state), "give the kernels NVSHMEM's state");
  return state;
}

std::byte* allocate(int device, size_t bytes) {
  const OnDevice scope(device);
  void* window = nvshmem_align(128, bytes);
  if (window == nullptr) {
    throw std::runtime_error("NVSHMEM could not allocate " + std::to_string(bytes) + " bytes");
  }
  return static_cast<std::byte*>(window);
}

void release(int device, std::byte* window) {
  const OnDevice scope(device);
  nvshmem_free(window);
}

std::byte* peer_window(std::byte* window, int pe) {
  return static_cast<std::byte*>(nvshmem_ptr(window, pe));
}

}  // namespace jax_ep::symmetric_heap
