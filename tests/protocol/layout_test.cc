// The arithmetic that every rank must agree on.
#include <numeric>
#include <stdexcept>

#include "csrc/protocol/limits.h"
#include "csrc/protocol/slabs.h"
#include "tests/expect.h"

namespace jax_ep {
namespace {

constexpr int kHopperShared = 227 * 1024, kAdaShared = 99 * 1024;

Shape make_shape(int ranks, int experts, int top_k, int tokens, int shared = kHopperShared) {
  return {ranks, experts, top_k, tokens, 16, shared, 8 * 14336, 16 * 14336};
}

void stamps_rise_across_every_wrap() {
  for (const uint64_t call : {1ull, (1ull << 32) - 1, (1ull << 39) - 1, (1ull << 40) - 1}) {
    EXPECT(reached(stamp(call + 1, 0), stamp(call, kCountMask)));
    EXPECT(!reached(stamp(call, kCountMask), stamp(call + 1, 0)));
    EXPECT(reached(stamp(call, 5), stamp(call, 5)) && !reached(stamp(call, 4), stamp(call, 5)));
  }
}

void signatures_tell_calls_apart() {
  const Signature base = sign(Operation::kCombine, {8, 64});
  EXPECT(base.operation() == Operation::kCombine && base.bits <= kCountMask);
  EXPECT(base.bits != sign(Operation::kDispatch, {8, 64}).bits);
  EXPECT(base.bits != sign(Operation::kCombine, {64, 8}).bits);
  for (int tokens = 9; tokens < 5000; ++tokens) {
    EXPECT(base.bits != sign(Operation::kCombine, {tokens, 64}).bits);
  }
}

void channels_cover_every_token_once() {
  const Shape shape = make_shape(8, 256, 8, 4096);
  for (const int tokens : {1, 5, 16, 17, 4095}) {
    int next = 0;
    for (int channel = 0; channel < shape.num_channels; ++channel) {
      EXPECT(shape.tokens_of(channel, tokens).begin == next);
      next = shape.tokens_of(channel, tokens).end;
    }
    EXPECT(next == tokens);
  }
}

void parcels_carry_every_byte_once() {
  std::vector<std::byte> row(200'000);
  std::vector<Transfer> transfers;
  size_t total = 0;
  for (const int bytes : {7168, 224, 0, 1, 3, 5, 9, kMaxSlotBytes, kMaxSlotBytes + 1, 100'001}) {
    transfers.push_back({&row[total], &row[total], bytes});
    total += bytes;
  }
  const std::byte* next = row.data();
  for (const Parcel& parcel : pack(transfers)) {
    int used = 0;
    for (const Slab& slab : parcel) {
      EXPECT(slab.from == next && slab.offset >= used && slab.offset % kVectorBytes == 0);
      next += slab.bytes;
      used = slab.offset + slab.bytes;
    }
    EXPECT(used <= parcel.bytes && parcel.bytes <= kMaxSlotBytes);
  }
  EXPECT(next == row.data() + total);
}

void teams_fit_the_block_for_every_row() {
  for (const Shape shape :
       {make_shape(1, 1, 1, 1), make_shape(72, 72, 255, 1, kAdaShared), make_shape(8, 256, 8, 1)}) {
    for (int bytes = 1; bytes <= kMaxSlotBytes; ++bytes) {
      const auto fits = [&](const auto& teams, int ring_bytes) {
        return teams.warps() <= kMaxWarps && teams.ring.slot_bytes >= bytes &&
               teams.shared_bytes() + kStaticSharedBytes <= shape.shared_bytes &&
               teams.ring.num_slots > 0 &&
               teams.ring.num_slots * teams.ring.slot_bytes <= ring_bytes;
      };
      const DispatchTeams dispatch = dispatch_teams(shape, bytes);
      EXPECT(fits(dispatch, shape.dispatch_ring_bytes) && dispatch.receivers > 0);
      EXPECT(dispatch.senders > 0 && dispatch.ring.num_slots % dispatch.senders == 0);
      const CombineTeams combine = combine_teams(shape, bytes);
      EXPECT(fits(combine, shape.combine_ring_bytes) && combine.fold_stages > 0 &&
             combine.sum_stages > 0);
      EXPECT(combine.adders * kWarpSize * kVectorsPerAdderLane * kVectorBytes >=
             combine.ring.slot_bytes);
    }
  }
}

void windows_stay_small() {
  const auto bytes = [](const Shape& shape) { return window_layout(shape).bytes(); };
  EXPECT(bytes(make_shape(8, 256, 8, 4096)) < 8 << 20);
  EXPECT(bytes(make_shape(16, 448, 8, 2048)) < 8 << 20);
  const auto rings = [](const Shape& shape) {
    return window_layout(shape).bytes() - window_layout(shape).rings.offset;
  };
  EXPECT(rings(make_shape(16, 16, 8, 1)) == rings(make_shape(16, 896, 8, 40960)));
}

void limits_are_refused_with_the_value() {
  const auto refusal = [](const Shape& shape) -> std::string {
    try {
      check_limits(shape);
      return "";
    } catch (const std::invalid_argument& error) {
      return error.what();
    }
  };
  EXPECT(refusal(make_shape(72, 7200, 255, 65793)).empty());
  EXPECT(refusal(make_shape(73, 73, 8, 1)).starts_with("The number of ranks is 73"));
  EXPECT(refusal(make_shape(8, 7208, 8, 1)).starts_with("`num_experts` is 7208"));
  EXPECT(refusal(make_shape(8, 8, 256, 1)).starts_with("`top_k` is 256"));
  EXPECT(refusal(make_shape(8, 8, 8, 1 << 21)).starts_with("`max_tokens` is 2097152"));
}

}  // namespace
}  // namespace jax_ep

int main() {
  using namespace jax_ep;
  RUN(stamps_rise_across_every_wrap());
  RUN(signatures_tell_calls_apart());
  RUN(channels_cover_every_token_once());
  RUN(parcels_carry_every_byte_once());
  RUN(teams_fit_the_block_for_every_row());
  RUN(windows_stay_small());
  RUN(limits_are_refused_with_the_value());
}
