// One channel of dispatch and combine on every rank of a cluster, in the host model.
#pragma once

#include <array>
#include <deque>

#include "tests/protocol/combine_warps.h"
#include "tests/protocol/dispatch_warps.h"

namespace jax_ep::model {

inline constexpr int kTopK = 4;

class Cluster {
 public:
  Cluster(const Shape& shape, Bug bug, unsigned seed)
      : shape_(shape),
        mailboxes_((shape.num_nodes() - 1) * shape.pipe_slots),
        slot_bytes_(shape.round_tokens * sizeof(uint64_t)),
        greetings_((shape.num_nodes() - 1) * kControlPipeSlots),
        machine_(shape.num_ranks,
                 (greetings_ + mailboxes_) * sizeof(Flags) + 2 * mailboxes_ * slot_bytes_, bug,
                 seed),
        random_(seed),
        windows_(shape.num_ranks),
        uses_(shape.num_ranks, std::vector<SlotUses>(mailboxes_ + greetings_)) {}

  // Random calls, on random routings.
  Outcome run(int calls, int max_tokens, int batch = kRing.num_slots) {
    const std::vector<Chosen> chosen = draw_calls(calls, max_tokens);
    return run(chosen, random_(), batch);
  }

  std::vector<Chosen> draw_calls(int calls, int max_tokens) {
    std::vector<Chosen> chosen;
    for (int call = 0; call < calls; ++call) chosen.push_back(draw(1 + random_() % max_tokens));
    return chosen;
  }

  // `combines` has a bit for each call.
  Outcome run(const std::vector<Chosen>& chosen, unsigned combines, int batch = kRing.num_slots) {
    for (const Chosen& each : chosen) routings_.emplace_back(shape_, each);
    for (int rank = 0; rank < shape_.num_ranks; ++rank) {
      machine_.spawn(rank, [=, this] {
        for (int call = 0; call < std::ssize(routings_); ++call)
          run_kernel(rank, call, routings_[call], combines >> call & 1, batch);
      });
    }
    return machine_.run();
  }

  // Even ranks dispatch by one routing. Odd ones dispatch or combine by the other.
  Outcome run_different_calls(const Chosen& even, const Chosen& odd, bool combines) {
    routings_.emplace_back(shape_, even), routings_.emplace_back(shape_, odd);
    for (int rank = 0; rank < shape_.num_ranks; ++rank) {
      machine_.spawn(rank, [=, this] {
        run_kernel(rank, 0, routings_[rank % 2], combines && rank % 2 != 0, 1);
      });
    }
    return machine_.run();
  }

  Sent sent() const { return sent_; }

 private:
  // Draws a routing. Each rank is idle, sends everything to a few ranks, or sends anywhere. Some
  // also fill one pipe, while their rare tokens for other nodes keep those messages open.
  Chosen draw(int tokens) {
    const int ranks = shape_.num_ranks;
    Chosen chosen{size_t(ranks), std::vector<std::set<int>>(tokens)};
    for (auto& own : chosen) {
      const int reach = std::array{0, std::min(ranks, 3), ranks, ranks}[random_() % 4];
      const int favourite = random_() % 3 == 0 ? random_() % ranks : -1;
      for (auto& token : own) {
        if (favourite >= 0) token.insert(favourite);
        if (favourite >= 0 && random_() % 16 != 0) continue;
        for (int k = 0; k < kTopK && reach > 0; ++k) token.insert(random_() % reach);
      }
    }
    return chosen;
  }

  void run_kernel(int rank, int call, const Routing& routing, bool combines, int batch) {
    const int node = routing.node_of(rank), peers = shape_.ranks_per_node;
    const Operation operation = combines ? Operation::kCombine : Operation::kDispatch;
    const CountingTransport transport{{machine_, rank, sign(operation, routing.tokens, {call})},
                                      sent_};
    const PipeMemory rows = pipes_of(rank, call, 0, shape_.pipe_slots, slot_bytes_);
    const PipeMemory control = pipes_of(rank, call, mailboxes_, kControlPipeSlots, 0);
    Block block{{machine_, std::span(windows_).subspan(node * peers, peers), rank % peers, call},
                {transport, shape_, rank, node, rows},
                routing,
                rank,
                combines ? Order::kForwards : throughput::kDispatchOrder};

    Warps warps;
    CombineState state;
    if (combines) {
      add_combine_warps(block, state, batch, warps);
    } else {
      // The kernel that scales orders its steps differently, so every other call is one.
      constexpr std::array kKernels{
          add_dispatch_warps<false, false>, add_dispatch_warps<false, true>,
          add_dispatch_warps<true, false>, add_dispatch_warps<true, true>};
      kKernels[2 * shape_.has_network() + call % 2](block, warps);
    }
    for (const PipeWarp job : {kRoomWatcher, kMessageWatcher})
      warps.push_back([&, job] { ServingWarp{block, job}.run({}); });
    warps.push_back([&] {
      const ServingWarp warp{block, kAcknowledger};
      Pipes{transport, shape_, rank, node, control}.greet(warp);
      warp.run({});
    });
    for (int i = 0, size = posters(shape_); i < size; ++i)
      warps.push_back([&, i, size] { ServingWarp{block, kFirstPoster}.run({i, size}); });

    block.channel.begin_handshake();
    machine_.kernel(rank, warps);
  }

  // The pipes whose mailboxes begin at `first`.
  PipeMemory pipes_of(int rank, int call, size_t first, int slots, size_t slot_bytes) {
    std::byte* staging = machine_.window(rank) + (mailboxes_ + greetings_) * sizeof(Flags);
    return {reinterpret_cast<Flags*>(machine_.window(rank)) + first,
            uses_[rank].data() + first,
            staging,
            staging + mailboxes_ * slot_bytes,
            slot_bytes,
            slots,
            PipeMemory::first_slot_after(call, slots)};
  }

  const Shape shape_;
  const size_t mailboxes_;
  const size_t slot_bytes_;
  const size_t greetings_;  // The mailboxes of the control pipes, which follow those of rows.
  Machine machine_;
  std::minstd_rand random_;
  std::vector<NodeWindow> windows_;
  std::vector<std::vector<SlotUses>> uses_;
  std::deque<Routing> routings_;
  Sent sent_;
};

}  // namespace jax_ep::model
