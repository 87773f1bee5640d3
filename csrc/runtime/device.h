// Plain CUDA resources. Nothing here may be called from a handler.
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
};

DeviceInfo describe_device(int device);

// Lets kernels on `device` use memory of `peer`. False if the hardware cannot.
bool enable_peer_access(int device, int peer);

std::byte* allocate_window(int device, size_t bytes);
void free_window(int device, std::byte* window);

void synchronize(int device);

}  // namespace jax_ep
