#include "csrc/runtime/device.h"

#include <stdexcept>

namespace jax_ep {

void check(cudaError_t error, const std::string& action) {
  if (error == cudaSuccess) return;
  cudaGetLastError();  // Or the next launch would report it again.
  throw std::runtime_error("could not " + action + ": " + cudaGetErrorString(error));
}

OnDevice::OnDevice(int device) {
  check(cudaGetDevice(&previous_), "find a CUDA device");
  check(cudaSetDevice(device), "use GPU " + std::to_string(device));
}

OnDevice::~OnDevice() {
  // Device 0 is also the answer when none was current, and selecting it would create a context.
  if (previous_ != 0) cudaSetDevice(previous_);
}

DeviceInfo describe_device(int device) {
  const OnDevice scope(device);
  cudaDeviceProp properties;
  check(cudaGetDeviceProperties(&properties, device), "read the GPU's properties");

  DeviceInfo info{.major = properties.major,
                  .shared_bytes = int(properties.sharedMemPerBlockOptin)};
  for (const unsigned char byte : properties.uuid.bytes) {
    info.uuid += {"0123456789abcdef"[byte / 16], "0123456789abcdef"[byte % 16]};
  }
  check(cudaDeviceGetAttribute(&info.num_sms, cudaDevAttrMultiProcessorCount, device),
        "count the GPU's SMs");
  info.rdma_write_ordering = properties.gpuDirectRDMAWritesOrdering;
  size_t total_bytes;
  check(cudaMemGetInfo(&info.free_bytes, &total_bytes), "read the GPU's free memory");
  return info;
}

bool enable_peer_access(int device, int peer) {
  if (device == peer) return true;
  const OnDevice scope(device);
  int possible = 0;
  check(cudaDeviceCanAccessPeer(&possible, device, peer), "ask about peer access");
  if (!possible) return false;

  const cudaError_t error = cudaDeviceEnablePeerAccess(peer, 0);
  if (error == cudaErrorPeerAccessAlreadyEnabled) {
    cudaGetLastError();
  } else {
    check(error, "enable peer access");
  }
  return true;
}

std::byte* allocate_window(int device, size_t bytes) {
  const OnDevice scope(device);
  void* window = nullptr;
  check(cudaMalloc(&window, bytes), "allocate " + std::to_string(bytes) + " bytes");
  return static_cast<std::byte*>(window);
}

void free_window(int device, std::byte* window) {
  const OnDevice scope(device);
  check(cudaFree(window), "free a window");
}

std::string export_window(int device, std::byte* window) {
  const OnDevice scope(device);
  cudaIpcMemHandle_t handle;
  check(cudaIpcGetMemHandle(&handle, window), "share a window with other processes");
  return {handle.reserved, sizeof(handle.reserved)};
}

std::byte* map_window(int device, const std::string& handle) {
  const OnDevice scope(device);
  cudaIpcMemHandle_t theirs{};
  handle.copy(theirs.reserved, sizeof(theirs.reserved));
  void* window = nullptr;
  if (cudaIpcOpenMemHandle(&window, theirs, cudaIpcMemLazyEnablePeerAccess) == cudaSuccess)
    return static_cast<std::byte*>(window);
  cudaGetLastError();
  return nullptr;
}

void unmap_window(int device, std::byte* window) {
  const OnDevice scope(device);
  check(cudaIpcCloseMemHandle(window), "unmap a peer's window");
}

void synchronize(int device) {
  const OnDevice scope(device);
  check(cudaDeviceSynchronize(), "wait for the GPU");
}

}  // namespace jax_ep
