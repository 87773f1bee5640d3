// Sums rows straight from memory, in registers. A warp takes 32 vectors of each row of a list, so a
// single token keeps a whole block busy, and no row passes through shared memory.
#pragma once

#include "csrc/device/ptx.cuh"
#include "csrc/protocol/teams.h"
#include "csrc/transfers/common/vector_sum.cuh"
#include "csrc/transfers/common/work_sharing.cuh"

namespace jax_ep::latency {

struct Term {
  const std::byte* from = nullptr;  // Null if it adds nothing.
  std::byte* to = nullptr;          // If not null, the sum ends with this term and goes there.
  const float* weight = nullptr;    // Null for 1.
  bool ends_inner = false;  // Whether an inner sum ends here, and is rounded into the outer one.
};

// A lane's vector of each row. A row that is not aligned is moved two bytes at a time.
template <bool kAligned>
struct LaneVector {
  int offset;
  int row_bytes;

  __device__ uint4 load(const std::byte* row) const {
    if (kAligned)
      return offset < row_bytes ? __ldcs(reinterpret_cast<const uint4*>(row + offset)) : uint4{};
    uint16_t halves[kVectorBytes / 2] = {};
    for_each_half([&](int i) { halves[i] = reinterpret_cast<const uint16_t*>(row + offset)[i]; });
    uint4 bits;
    memcpy(&bits, halves, sizeof(bits));
    return bits;
  }

  // One lane prefetches the vectors of the whole warp.
  __device__ void prefetch_strip(const std::byte* row) const {
    const int begin = offset - offset % kStripBytes;
    ptx::bulk_prefetch(row + begin, min(row_bytes - begin, int(kStripBytes)));
  }

  __device__ void store(std::byte* row, uint4 bits) const {
    if (kAligned) {
      if (offset < row_bytes) __stwb(reinterpret_cast<uint4*>(row + offset), bits);
      return;
    }
    uint16_t halves[kVectorBytes / 2];
    memcpy(halves, &bits, sizeof(bits));
    for_each_half([&](int i) { reinterpret_cast<uint16_t*>(row + offset)[i] = halves[i]; });
  }

 private:
  template <typename Visit>
  __device__ void for_each_half(Visit visit) const {
#pragma unroll
    for (int i = 0; i < kVectorBytes / 2; ++i) {
      if (offset + 2 * i < row_bytes) visit(i);
    }
  }
};

template <typename TermAt>
__device__ Term term_of_lane(Range terms, TermAt term_at) {
  return this_lane() < terms.size() ? term_at(terms.begin + this_lane()) : Term{};
}

// Sums one strip of the terms. `own` is this lane's term among the first 32.
template <typename Scalar, bool kNested, bool kAligned, typename TermAt>
__device__ void sum_strip(Range terms, LaneVector<kAligned> vector, Term own, TermAt term_at) {
  constexpr int kInFlight = !kAligned ? 1 : 4;
  VectorSum<Scalar> sum, outer;
#pragma unroll 1
  for (int base = terms.begin; base < terms.end; base += kWarpSize) {
    if (base > terms.begin) own = term_of_lane({base, terms.end}, term_at);
    const float weight = own.weight ? *own.weight : 1;
    const unsigned has_row = __ballot_sync(kAllLanes, own.from != nullptr);
    const unsigned closes = __ballot_sync(kAllLanes, own.to != nullptr);
    const unsigned ends_inner = kNested ? __ballot_sync(kAllLanes, own.ends_inner) : 0;
#pragma unroll 1
    for (unsigned left = has_row | closes | ends_inner; left != 0;) {
      uint4 loaded[kInFlight];
      unsigned ahead = left;
#pragma unroll
      for (int i = 0; i < kInFlight; ++i, ahead &= ahead - 1) {
        const std::byte* from = of_lane(own.from, __ffs(ahead) - 1);
        loaded[i] = has_row & ahead & -ahead ? vector.load(from) : uint4{};
      }
      // Prefetch the next batch into L2, since the registers have no room for it.
      if (kAligned && (has_row & ahead) >> this_lane() & 1 &&
          __popc(ahead & lanes_below()) < kInFlight)
        vector.prefetch_strip(own.from);
#pragma unroll
      for (int i = 0; i < kInFlight; ++i, left &= left - 1) {
        const unsigned bit = left & -left;
        const int lane = __ffs(left) - 1;
        if (has_row & bit) sum.add(loaded[i], of_lane(weight, lane));
        if (ends_inner & bit) outer.add(sum.take(), 1);
        if (closes & bit) vector.store(of_lane(own.to, lane), (kNested ? outer : sum).take());
      }
    }
  }
}

// How a block's warps divide rows of one width. A crew has one warp for each strip of a row, and
// sums its own list of terms.
struct Crews {
  Element element;
  int row_bytes;
  bool is_aligned;
  Divider strips = ceil_div(row_bytes, kStripBytes);
  int count = kMaxWarps / strips;

  constexpr int threads() const { return count * strips * kWarpSize; }
  __device__ int own() const { return this_warp() / strips; }
  __device__ int strip() const { return this_warp() % strips; }

  // The whole crew calls this, with the same terms. Their rows and weights are read only once
  // `await_data()` has returned true, and the first terms are looked up before it.
  template <bool kNested, typename TermAt, typename AwaitData>
  __device__ void sum(Range terms, TermAt term_at, AwaitData await_data) const {
    const Term first = term_of_lane(terms, term_at);
    if (!await_data() || terms.size() == 0) return;
    const int offset = strip() * kStripBytes + this_lane() * kVectorBytes;
    with_scalar(element, [&]<typename Scalar>(Scalar) {
      if (is_aligned) [[likely]]
        return sum_strip<Scalar, kNested>(terms, LaneVector<true>{offset, row_bytes}, first,
                                          term_at);
      sum_strip<Scalar, kNested>(terms, LaneVector<false>{offset, row_bytes}, first, term_at);
    });
  }
};

}  // namespace jax_ep::latency
