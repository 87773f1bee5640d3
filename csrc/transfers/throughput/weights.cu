// Moves one number for each assignment to its row, and back. Each direction costs one message
// between nodes and one handshake within them.
#include "csrc/transfers/common/rows.cuh"
#include "csrc/transfers/throughput/weights.cuh"

namespace jax_ep::throughput {
namespace {

constexpr int kThreads = 1024;

struct WeightsArgs : Args {
  WeightsOp op;
};

// Calls `visit(row, word)` with the window's word for each of the channel's incoming rows.
template <typename Visit>
__device__ void for_each_incoming(const Args& args, const Channel& channel, Visit visit) {
  for_each_by_threads(args.spans().incoming, [&](int i) {
    const Incoming entry = args.incoming()[i];
    visit(entry.row, args.weight_at_source(channel, entry));
  });
}

__device__ void return_weights(const WeightsArgs& args, const Channel& channel) {
  const ControlMessages messages(channel);
  if (!messages.await_room()) return;
  for_each_outgoing(args, [&](const Item& item, const Outgoing& entry, int index) {
    float weight = 0;
    if (entry.row >= 0) {
      weight = entry.term == Term::kOwnRow ? args.op.from[entry.row]
                                           : channel.weights(channel.local_rank())[index];
    }
    (item.node == args.handle.node ? args.op.to[assignment_of(args, item, entry)]
                                   : in_message(args, messages.to(item.node), item.visit, entry)) =
        weight;
  });
  if (!channel.shape().has_network() || !swap_weights(args, messages, args.relayed_visits()))
    return;
  for_each_outgoing(args, [&](const Item& item, const Outgoing& entry, int) {
    if (entry.node < 0) return;
    args.op.to[assignment_of(args, item, entry)] =
        in_message(args, messages.from(entry.node), visit_of(args, item, entry), entry);
  });
  messages.release();
}

__global__ void __launch_bounds__(kThreads)
    dispatch_weights_kernel(const __grid_constant__ WeightsArgs args) {
  __shared__ Channel::State state;
  const Channel channel(args.handle, args.signature, state);
  const ControlMessages messages(channel);
  const auto word = [&](const Outgoing& entry, int index) -> float& {
    return entry.term == Term::kOwnRow ? args.op.to[entry.row]
                                       : channel.weights(channel.local_rank())[index];
  };

  if (channel.all_ok()) offer_weights(args, messages, args.op.from, word);
  if (messages.release_during_handshake()) {
    for_each_incoming(args, channel, [&](int row, float weight) { args.op.to[row] = weight; });
    pad(args.op.to, args.extents(), channel.shape().local_experts());
  }
  if (!channel.finish()) poison(args.op.to, args.num_rows);
}

__global__ void __launch_bounds__(kThreads)
    collect_weights_kernel(const __grid_constant__ WeightsArgs args) {
  __shared__ Channel::State state;
  const Channel channel(args.handle, args.signature, state);

  if (channel.ok())
    for_each_incoming(args, channel, [&](int row, float& word) { word = args.op.from[row]; });
  if (channel.handshake(Channel::kWrites)) return_weights(args, channel);
  if (!channel.finish()) poison(args.op.to, args.num_tokens * channel.shape().top_k);
}

const bool kListed = list_kernels(dispatch_weights_kernel, collect_weights_kernel);

}  // namespace

cudaError_t enqueue(const Context& context, const WeightsOp& op) {
  const auto kernel = op.collects ? collect_weights_kernel : dispatch_weights_kernel;
  return launch(context, kernel, kThreads, 0, {Args::of(context, signature_of(context, op)), op});
}

}  // namespace jax_ep::throughput
