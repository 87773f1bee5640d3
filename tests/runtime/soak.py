"""Random calls on eight ranks, each checked on the device. Usage: soak.py [CALLS [SEED]]"""

import collections
import contextlib
import functools
import sys
import time

import jax
import jax.numpy as jnp
import memory
import numpy as np
from harness import Ranks, Setup, delay, on_gpu, scale_by_expert
from jax import lax

import jax_ep

RANKS, EXPERTS, TOP_K, HIDDEN = 8, 32, 4, 256
CALLS_IN_A_ROUND = 3  # plan, dispatch and combine.
SAMPLES = 10
PRIMES = np.uint32([2654435761, 2246822519, 3266489917, 668265263, 374761393])
# Each group's share of the calls, and its token counts. "auto" takes the latency mode up to 128.
MIX = {
    Setup("throughput"): (0.35, (5, 256)),
    Setup("latency"): (0.3, (1, 100)),
    Setup("auto", 4): (0.25, (64, 200)),
    Setup("auto", 4, hostile=True): (0.1, (24, 130)),
}


def dice(sides, *keys):
    """A hash, so that every rank can work out the others' throws."""
    state = sum(jnp.uint32(key) * prime for key, prime in zip(keys, PRIMES, strict=False))
    state = (state ^ (state >> 15)) * np.uint32(0x85EBCA6B)
    return jnp.int32((state >> 8) % jnp.uint32(sides))


def routing(number, rank, tokens):
    """From all on one expert to uniform, with holes and repeats, and 0 to `tokens` live tokens."""
    token, k = jnp.arange(tokens)[:, None], jnp.arange(TOP_K)
    spread = jnp.minimum(1 << dice(8, 0, number), EXPERTS)
    ids = (dice(EXPERTS, 1, number) + dice(spread, 2, number, rank, token, k)) % EXPERTS
    live = token < dice(tokens + tokens // 2, 3, number, rank)
    return jnp.where(live & (dice(8, 4, number, rank, token, k) > 0), ids, -1)


def wrong_values(group, tokens, number):
    """One round. No sum exceeds 7 * 2 * 4 * TOP_K = 224, so bfloat16 holds each exactly."""
    me, token = lax.axis_index("ep"), jnp.arange(tokens)[:, None]
    ids = routing(number, me, tokens)
    x = 1 + dice(7, 5, number, me, token, jnp.arange(HIDDEN))
    weights = 1 + dice(2, 6, number, me, token, jnp.arange(TOP_K))
    experts = me * group.num_local_experts + jnp.arange(group.num_local_experts)

    def scale(expert):
        return 1 + dice(4, 7, number, expert)

    def pause(value, site):
        return delay(value, jnp.maximum(dice(64, 8, number, me, site) - 60, 0))

    plan = jax_ep.plan(pause(ids, 0), group)
    rows = jax_ep.dispatch(x.astype(jnp.bfloat16), plan)
    rows = scale_by_expert(rows, plan, scale(experts).astype(jnp.float32))
    y = jax_ep.combine(pause(rows, 1), plan, jnp.where(ids < 0, jnp.nan, weights))

    all_ids = routing(number, jnp.arange(RANKS)[:, None, None], tokens)
    counts = (all_ids.reshape(-1, 1) == experts).sum(0)
    gain = jnp.where(ids < 0, 0, weights * scale(ids)).sum(1, keepdims=True)
    wrong = (y.astype(jnp.float32) != x * gain).sum() + (plan.counts != counts).sum()
    return wrong, counts.sum()


def burst(group, tokens, rounds, tally):
    """`tally` holds the next round's number, the wrong values and the rows received."""

    def one_round(tally, _):
        counted = jnp.stack([1, *wrong_values(group, tokens, tally[0])])
        return tally + counted.astype(jnp.uint32), None

    return lax.scan(one_round, tally, length=rounds)[0]


def soak(calls=100_000, seed=0, *, mix=MIX, rounds=25):
    with contextlib.ExitStack() as stack:
        programs, start = {}, time.monotonic()
        for setup, (_, tokens) in mix.items():
            # A set-up's tuning lasts as long as its Ranks, so only the group outlives the block.
            with Ranks(RANKS, setup) as ranks:
                options = {"num_experts": EXPERTS, "top_k": TOP_K, "hidden": HIDDEN}
                options |= {"mode": setup.mode, "ranks_per_node": setup.ranks_per_node}
                options |= {"num_sms": 2 if setup.hostile else None, "timeout": 30}
                options |= {"backend": "cuda" if on_gpu() else "xla", "max_tokens": max(tokens)}
                ranks.meet("make a group")
                group = stack.enter_context(jax_ep.Group(ranks.mesh, "ep", **options))
            tally = ranks.put(np.uint32([[seed << 24, 0, 0]] * RANKS))
            for size in tokens:
                program = jax.jit(ranks.mapped(functools.partial(burst, group, size, rounds)))
                programs[setup, size] = program.lower(tally).compile()
        say(f"{len(programs)} programs compiled in {time.monotonic() - start:.0f} s")

        random = np.random.default_rng(seed)  # The same in every process.
        cases, odds = list(programs), np.array([mix[setup][0] for setup, _ in programs])
        drawn = random.choice(
            len(cases), -(-calls // (CALLS_IN_A_ROUND * rounds)), p=odds / odds.sum()
        )
        for case in cases:  # A first run takes memory that later ones reuse.
            jax.block_until_ready(programs[case](tally))
        seconds, samples = collections.Counter(), []
        for part in np.array_split(drawn, min(SAMPLES, len(drawn))):
            for case in (cases[index] for index in part):
                start = time.monotonic()
                time.sleep(0.003 * (random.integers(4 * RANKS) == jax.process_index()))
                tally = jax.block_until_ready(programs[case](tally))
                seconds[str(case[0])] += time.monotonic() - start
            own = np.concatenate([shard.data for shard in tally.addressable_shards])
            assert not own[:, 1].any(), f"{own[:, 1]} wrong values before round {own[0, 0]}"
            samples.append(memory.sample(ranks))
        say(", ".join(f"{name} {spent:.1f} s" for name, spent in seconds.items()))
    assert own[:, 2].all(), "a rank never received a row"
    print(
        f"exact: {CALLS_IN_A_ROUND * (int(own[0, 0]) - (seed << 24))} calls, {own[:, 2].sum()} rows"
    )
    return samples


def say(text):
    if jax.process_index() == 0:
        print(text)


if __name__ == "__main__":
    jax_ep.initialize()
    if not jax.distributed.is_initialized():
        jax.config.update("jax_num_cpu_devices", RANKS)
    samples = soak(*map(int, sys.argv[1:]))
    memory.assert_flat(samples, host_slack=16 * 2**20, device_slack=4 * 2**20)
