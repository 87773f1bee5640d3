// The arithmetic that every rank must agree on.
#include <climits>
#include <stdexcept>

#include "csrc/protocol/combine_teams.h"
#include "csrc/protocol/dispatch_teams.h"
#include "csrc/protocol/limits.h"
#include "csrc/protocol/packed_row.h"
#include "tests/expect.h"

namespace jax_ep {
namespace {

constexpr int kHopperShared = 227 * 1024, kAdaShared = 99 * 1024;

Shape make_shape(int ranks, int experts, int top_k, int tokens, int shared = kHopperShared,
                 int nodes = 1) {
  return {ranks,     ranks / nodes, experts, top_k, 16, shared, 14336, tokens,
          8 * 14336, 16 * 14336,    8,       8,     0,  16,     true};
}

void stamps_rise_across_every_wrap() {
  for (const uint64_t call : {1ull, (1ull << 32) - 1, (1ull << 39) - 1, (1ull << 40) - 1}) {
    EXPECT(reached(stamp(call + 1, 0), stamp(call, kCountMask)));
    EXPECT(!reached(stamp(call, kCountMask), stamp(call + 1, 0)));
    EXPECT(reached(stamp(call, 5), stamp(call, 5)) && !reached(stamp(call, 4), stamp(call, 5)));
  }
}

void signatures_tell_calls_apart() {
  const Signature base = sign(Operation::kCombine, 8, {64});
  EXPECT(base.operation() == Operation::kCombine && base.bits <= kCountMask);
  EXPECT(base.bits != sign(Operation::kDispatch, 8, {64}).bits);
  EXPECT(base.bits != sign(Operation::kCombine, 64, {8}).bits);
  for (int tokens = 9; tokens < 5000; ++tokens) {
    EXPECT(base.bits != sign(Operation::kCombine, tokens, {64}).bits);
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

void pieces_become_fields_of_packed_rows() {
  std::byte from[1000], to[1000];
  const Payload payload{{{from, to, 500, 500}, {from + 500, to + 500, 3, 3}}};
  const std::vector<PackedRow> rows =
      pack(payload, {{{0, 0, 0, 256}, {1, 0, 256, 244}, {1, 1, 0, 3}}});
  EXPECT(rows.size() == 2 && rows[0].bytes == 256 && rows[1].bytes == 272);
  EXPECT(rows[1].fields[0].input(1) == from + 756 && rows[1].fields[0].output(0) == to + 256);
  EXPECT(rows[1].fields[1].offset == 256 && rows[1].num_fields == 2);
  EXPECT(rows[1].fields[0].bytes + rows[1].fields[1].bytes == 247);
}

void a_quantized_piece_reads_its_own_values() {
  std::byte memory[2000];
  const Payload payload{{{nullptr, memory, 300, 300}, {nullptr, memory, 12, 12}},
                        {memory, 1200, 300, Element::kFloat32}};
  const Quantized source = pack(payload, {{{0, 0, 256, 44}, {0, 1, 8, 4}}})[0].quantized;
  EXPECT(source.from == memory + 1024 && source.count == 44);
}

void fp8_from_another_dtype_is_another_call() {
  const auto bits = [](Element element, bool power_of_two) {
    const PackedRow packed{.bytes = 4224, .quantized = {nullptr, 0, 4096, element, power_of_two}};
    return packed.signature(Operation::kDispatch, 8, 64, 0).bits;
  };
  EXPECT(bits(Element::kBFloat16, false) != bits(Element::kFloat32, false));
  EXPECT(bits(Element::kBFloat16, false) != bits(Element::kBFloat16, true));
}

void a_divider_divides_as_an_int_does() {
  for (const int start : {1, 1 << 15, INT_MAX - 300}) {
    for (int by = start; by < start + 300; ++by) {
      const int last = INT_MAX / by * by;
      for (const int x : {0, 1, by - 1, by, 12345, int(kCountMask), last - 1, last, INT_MAX})
        EXPECT(x / Divider(by) == x / by && x % Divider(by) == x % by);
    }
  }
}

void teams_fit_the_block_for_every_row(const Shape& shape) {
  for (int bytes = kVectorBytes; bytes <= kMaxSlotBytes; bytes += kVectorBytes) {
    const auto fits = [&](const auto& teams, int ring_bytes) {
      return teams.warps() <= kMaxWarps && teams.ring.slot_bytes >= bytes &&
             teams.shared_bytes() + kStaticSharedBytes <= shape.shared_bytes &&
             teams.ring.num_slots > 0 && teams.ring.num_slots * teams.ring.slot_bytes <= ring_bytes;
    };
    for (const int quantized : {0, std::min(bytes, kMaxSlotBytes / 2)}) {
      const DispatchTeams teams = dispatch_teams(
          shape,
          {.bytes = bytes, .quantized = {.count = quantized, .element = Element::kBFloat16}});
      EXPECT(fits(teams, shape.dispatch_ring_bytes) && teams.receivers > 0);
      EXPECT(teams.warps() <= kMaxDispatchWarps);
      EXPECT(teams.senders > 0 && teams.ring.num_slots % teams.senders == 0);
    }
    const CombineTeams teams = combine_teams(shape, {.bytes = bytes});
    EXPECT(fits(teams, shape.combine_ring_bytes) && teams.fold_stages > 0);
    EXPECT(teams.fold_stages < teams.stages.count && teams.stages.count <= kMaxPipelineStages);
    int warp = 0;
    for (int role = 0; warp < teams.warps(); ++role) {
      for (int member = 0, size = teams.role_of(warp).team.size; member < size; ++member) {
        const CombineWarp found = teams.role_of(warp++);
        EXPECT(found.role == CombineRole(role) && found.team.member == member);
      }
    }
    EXPECT(warp == teams.warps());
    EXPECT(teams.stages.batch <= std::min<int>(kMaxBatch, teams.ring.num_slots));
    EXPECT(teams.adders * teams.stages.strips * kStripBytes == teams.stages.slot_bytes);
    EXPECT(teams.stages.slot_bytes >= teams.ring.slot_bytes && teams.adders <= kMaxAdders);
    EXPECT(shape.has_network() || teams.stages.strips < kMaxStrips || teams.stages.batch == 1);
  }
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
  EXPECT(refusal(make_shape(73, 73, 8, 1)).starts_with("`ranks_per_node` is 73"));
  EXPECT(refusal(make_shape(8, 7208, 8, 1)).starts_with("`num_experts` is 7208"));
  EXPECT(refusal(make_shape(8, 8, 256, 1)).starts_with("`top_k` is 256"));
  EXPECT(refusal(make_shape(8, 8, 8, 1 << 21)).starts_with("`max_tokens` is 2097152"));
}

}  // namespace
}  // namespace jax_ep

int main() {
  using namespace jax_ep;
  RUN(fp8_from_another_dtype_is_another_call());
  RUN(a_divider_divides_as_an_int_does());
  RUN(stamps_rise_across_every_wrap());
  RUN(signatures_tell_calls_apart());
  RUN(channels_cover_every_token_once());
  RUN(pieces_become_fields_of_packed_rows());
  RUN(a_quantized_piece_reads_its_own_values());
  for (const int shared : {kHopperShared, kAdaShared}) {
    for (const int top_k : {1, 8, 255}) {
      RUN(teams_fit_the_block_for_every_row(make_shape(1, 1, top_k, 1, shared)));
      for (const int nodes : {1, 2, 9, 72})
        RUN(teams_fit_the_block_for_every_row(make_shape(72, 72, top_k, 1, shared, nodes)));
    }
  }
  RUN(limits_are_refused_with_the_value());
}
