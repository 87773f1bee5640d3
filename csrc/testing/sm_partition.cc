#include "csrc/testing/sm_partition.h"

#include <cuda.h>

#include <stdexcept>
#include <string>
#include <vector>

#include "csrc/runtime/device.h"

namespace jax_ep::testing {
namespace {

// The module does not link to the driver, so that it loads where there is none.
template <typename Function, typename... Arguments>
void call_driver(const char* name, Arguments... arguments) {
  constexpr int kVersion = 12080;
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, kVersion, cudaEnableDefault, nullptr),
        std::string("find ") + name);
  const int status =
      function ? reinterpret_cast<Function*>(function)(arguments...) : CUDA_ERROR_NOT_FOUND;
  if (status == CUDA_SUCCESS) return;
  throw std::runtime_error("could not give each rank SMs of its own: " + std::string(name) +
                           " returned " + std::to_string(status));
}

#define JAX_EP_DRIVER(name, ...) call_driver<decltype(name)>(#name, __VA_ARGS__)

// Parts that follow the GPU's own clusters of SMs (GPCs) are tried first. With others, several
// ranks' blocks can crowd one cluster's path to L2, as they could not with a GPU each.
std::vector<CUdevResource> split_sms(int device, unsigned count) {
  constexpr unsigned kClusterGranularity = 8;
  CUdevResource all;
  JAX_EP_DRIVER(cuDeviceGetDevResource, device, &all, CU_DEV_RESOURCE_TYPE_SM);
  const unsigned sms = all.sm.smCount / count / 2 * 2;
  std::vector<CUdevResource> parts(count);
  const auto split = [&](unsigned flags) {
    unsigned made = count;
    JAX_EP_DRIVER(cuDevSmResourceSplitByCount, parts.data(), &made, &all, nullptr, flags, sms);
    return made;
  };
  if (sms % kClusterGranularity == 0 && split(0) == count) return parts;
  const unsigned made = split(CU_DEV_SM_RESOURCE_SPLIT_IGNORE_SM_COSCHEDULING);
  if (made == count) return parts;
  throw std::runtime_error("the GPU splits into " + std::to_string(made) + " parts, not " +
                           std::to_string(count));
}

}  // namespace

SmPartition::SmPartition(int device, int index, int count) {
  const OnDevice scope(device);
  std::vector<CUdevResource> parts = split_sms(device, count);
  CUdevResourceDesc description;
  CUgreenCtx green;
  CUcontext context;
  JAX_EP_DRIVER(cuDevResourceGenerateDesc, &description, &parts.at(index), 1);
  JAX_EP_DRIVER(cuGreenCtxCreate, &green, description, device, CU_GREEN_CTX_DEFAULT_STREAM);
  JAX_EP_DRIVER(cuGreenCtxStreamCreate, &stream_, green, CU_STREAM_NON_BLOCKING, 0);
  // An event is recorded on a stream of its own context.
  JAX_EP_DRIVER(cuEventCreate, &there_, CU_EVENT_DISABLE_TIMING);
  JAX_EP_DRIVER(cuCtxFromGreenCtx, &context, green);
  JAX_EP_DRIVER(cuCtxPushCurrent, context);
  JAX_EP_DRIVER(cuEventCreate, &back_, CU_EVENT_DISABLE_TIMING);
  JAX_EP_DRIVER(cuCtxPopCurrent, &context);
  num_sms_ = parts[index].sm.smCount;
}

cudaError_t SmPartition::launch(cudaStream_t stream, const Rig::Enqueue& enqueue) {
  const auto order = [](cudaStream_t first, cudaEvent_t event, cudaStream_t second) {
    const cudaError_t error = cudaEventRecord(event, first);
    return error ? error : cudaStreamWaitEvent(second, event);
  };
  const std::scoped_lock lock(mutex_);
  if (const cudaError_t error = order(stream, there_, stream_)) return error;
  if (const cudaError_t error = enqueue(stream_)) return error;
  return order(stream_, back_, stream);
}

}  // namespace jax_ep::testing
