#include "csrc/gemm/sm90/boxes.h"

#include <array>
#include <stdexcept>
#include <string>

#include "csrc/runtime/device.h"

namespace jax_ep::gemm {
namespace {

// Through the runtime, so that the module loads on a machine with no driver.
auto* encoder() {
  void* found = nullptr;
  check(
      cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &found, 12000, cudaEnableDefault),
      "find cuTensorMapEncodeTiled");
  return reinterpret_cast<decltype(cuTensorMapEncodeTiled)*>(found);
}

CUtensorMap encode(const void* data, int element_bytes, std::array<int64_t, 3> sizes,
                   std::array<int64_t, 2> strides, Lines lines = {},
                   cuuint32_t box_lines = kBoxLines) {
  static auto* const kEncode = encoder();
  const auto type =
      element_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16;
  const cuuint32_t box[] = {cuuint32_t(lines.bytes / element_bytes), box_lines, 1};
  const cuuint32_t dense[] = {1, 1, 1};
  CUtensorMap map;
  const CUresult status = kEncode(
      &map, type, sizes.size(), const_cast<void*>(data),
      reinterpret_cast<cuuint64_t*>(sizes.data()), reinterpret_cast<cuuint64_t*>(strides.data()),
      box, dense, CU_TENSOR_MAP_INTERLEAVE_NONE,
      lines.bytes == kLineBytes ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE,
      lines.reads_ahead ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("could not describe rows of " + std::to_string(strides[0]) +
                             " bytes to the GPU: CUDA error " + std::to_string(status));
  }
  return map;
}

}  // namespace

Matrices::Matrices(const Array& array, int element_bytes, Lines lines) {
  const int groups = array.size(0), rows = array.size(1), columns = array.size(2);
  const int64_t stride = int64_t{columns} * element_bytes;
  map_ = encode(array.data, element_bytes, {columns, rows, groups}, {stride, stride * rows}, lines);
}

Stack::Stack(const Joined& arrays, int element_bytes, Lines lines)
    : home_(arrays.home, element_bytes, lines), split_(arrays.split()) {
  if (arrays.borrowed.data) borrowed_ = {arrays.borrowed, element_bytes, lines};
}

Rows::Rows(const Array& array, int element_bytes) {
  const int rows = array.size(0), columns = array.size(1);
  const int64_t stride = int64_t{columns} * element_bytes;
  map_ = encode(array.data, element_bytes, {columns, kBoxLines, rows}, {stride, stride});
}

ResultRows::ResultRows(const Joined& arrays, int element_bytes)
    : split_(arrays.split()), group_rows_(arrays.home.shape.size() == 3 ? arrays.home.size(1) : 0) {
  const auto describe = [&](const Array& array) {
    const int64_t windows = int64_t{array.size(0)} * std::max(group_rows_, 1) + kLines;
    const int64_t stride = array.shape.back() * element_bytes;
    if (std::max(windows, stride) > INT32_MAX)
      throw std::invalid_argument("a result has over 2^31 rows, or as many bytes in one");
    // The first windows begin before the array, where no box reaches.
    const auto* first = static_cast<const std::byte*>(array.data) - kLines * stride;
    return encode(first, 1, {stride, kLines, windows}, {stride, stride}, {}, kLines);
  };
  maps_[0] = describe(arrays.home);
  if (arrays.borrowed.data) maps_[1] = describe(arrays.borrowed);
}

}  // namespace jax_ep::gemm
