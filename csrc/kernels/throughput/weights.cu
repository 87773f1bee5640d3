// Moves one number for each assignment to its row, and back. They are small enough to lie in the
// window whole, so each direction costs one message between nodes and one handshake within them.
#include "csrc/kernels/common/rows.cuh"
#include "csrc/kernels/throughput/relay.cuh"

namespace jax_ep::throughput {
namespace {

constexpr int kThreads = 1024;

struct WeightsArgs : Args {
  WeightsOp op;
};

// Calls `visit(item, position, entry, index)` for each assignment of each of the channel's items.
template <typename Visit>
__device__ void for_each_outgoing(const Args& args, Visit visit) {
  const int top_k = args.handle.shape.top_k;
  const Range items = args.spans().items;
  for_each_by_threads({items.begin * top_k, items.end * top_k}, [&](int i) {
    const Outgoing entry = args.outgoing()[i];
    visit(args.items()[i / top_k], entry.position, entry, i - i % top_k + entry.position);
  });
}

// Calls `visit(row, word)` with the window's word for each of the channel's incoming rows.
template <typename Visit>
__device__ void for_each_incoming(const Args& args, const Channel& channel, Visit visit) {
  for_each_by_threads(args.spans().incoming, [&](int i) {
    const Incoming entry = args.incoming()[i];
    visit(entry.row, args.weight_at_source(channel, entry));
  });
}

// A control message holds top_k numbers for each token that crosses.
__device__ float& in_message(const Args& args, std::byte* message, int visit, int position) {
  return reinterpret_cast<float*>(message)[visit * args.handle.shape.top_k + position];
}

__device__ int visit_of(const Args& args, const Item& own, const Outgoing& entry) {
  return args.own_visits().of_token(own.token, entry.node);
}

__device__ int assignment_of(const Args& args, const Item& own, int position) {
  return (args.tokens().begin + own.token) * args.handle.shape.top_k + position;
}

__device__ bool swap(const Args& args, const ControlMessages& messages, const Visits& visits) {
  return messages.swap(
      [&](int node) { return visits.total(node) * args.handle.shape.top_k * sizeof(float); });
}

__device__ void offer_weights(const WeightsArgs& args, const Channel& channel,
                              const ControlMessages& messages) {
  const auto own = [&](const Item& item, int position) {
    return args.op.from[assignment_of(args, item, position)];
  };
  if (channel.shape().has_network()) {
    if (!messages.await_room()) return;
    for_each_outgoing(args, [&](const Item& item, int position, const Outgoing& entry, int) {
      if (entry.node < 0) return;
      in_message(args, messages.to(entry.node), visit_of(args, item, entry), position) =
          own(item, position);
    });
    if (!swap(args, messages, args.own_visits())) return;
  }
  for_each_outgoing(args, [&](const Item& item, int position, const Outgoing& entry, int index) {
    if (entry.row < 0) return;
    const float weight = item.node == args.handle.node
                             ? own(item, position)
                             : in_message(args, messages.from(item.node), item.visit, position);
    (entry.term == Term::kOwnRow ? args.op.to[entry.row]
                                 : channel.weights(channel.local_rank())[index]) = weight;
  });
}

__device__ void return_weights(const WeightsArgs& args, const Channel& channel) {
  const ControlMessages messages(channel);
  if (!messages.await_room()) return;
  for_each_outgoing(args, [&](const Item& item, int position, const Outgoing& entry, int index) {
    float weight = 0;
    if (entry.row >= 0) {
      weight = entry.term == Term::kOwnRow ? args.op.from[entry.row]
                                           : channel.weights(channel.local_rank())[index];
    }
    (item.node == args.handle.node
         ? args.op.to[assignment_of(args, item, position)]
         : in_message(args, messages.to(item.node), item.visit, position)) = weight;
  });
  if (!channel.shape().has_network() || !swap(args, messages, args.relayed_visits())) return;
  for_each_outgoing(args, [&](const Item& item, int position, const Outgoing& entry, int) {
    if (entry.node < 0) return;
    args.op.to[assignment_of(args, item, position)] =
        in_message(args, messages.from(entry.node), visit_of(args, item, entry), position);
  });
  messages.release();
}

__global__ void __launch_bounds__(kThreads)
    dispatch_weights_kernel(const __grid_constant__ WeightsArgs args) {
  __shared__ Channel::State state;
  const Channel channel(args.handle, args.signature, state);
  const ControlMessages messages(channel);

  if (channel.all_ok()) offer_weights(args, channel, messages);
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

cudaError_t enqueue(const LaunchContext& context, const WeightsOp& op) {
  const auto kernel = op.collects ? collect_weights_kernel : dispatch_weights_kernel;
  return launch(context, kernel, kThreads, 0, {Args::of(context, signature_of(context, op)), op});
}

}  // namespace jax_ep::throughput
