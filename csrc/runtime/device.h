// Plain CUDA resources. Of these, a handler may call only check().
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <string>

namespace jax_ep {

// Throws std::runtime_error, saying what could not be done.
void check(cudaError_t error, const std::string& action);

// Makes a device current on this thread for a scope.
class OnDevice {
 public:
  explicit OnDevice(int device);
  OnDevice(const OnDevice&) = delete;
  ~OnDevice();

 private:
  int previous_;
};

struct DeviceInfo {
  std::string uuid;
  int major;
  int num_sms;       // Under MPS, this process's share.
  int shared_bytes;  // The most that a block may ask for.
  size_t free_bytes;
  int rdma_write_ordering;  // A cudaGPUDirectRDMAWritesOrdering.
};

DeviceInfo describe_device(int device);

// Lets kernels on `device` use memory of `peer`. False if the hardware cannot.
bool enable_peer_access(int device, int peer);

std::byte* allocate_window(int device, size_t bytes);
void free_window(int device, std::byte* window);

// A window's name for other processes on this host. They must unmap it before it is freed.
std::string export_window(int device, std::byte* window);
// Null if this process cannot reach that GPU's memory.
std::byte* map_window(int device, const std::string& handle);
void unmap_window(int device, std::byte* window);

void synchronize(int device);

}  // namespace jax_ep
