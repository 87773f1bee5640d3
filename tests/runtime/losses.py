"""Eight ranks decode while one is lost. Usage: losses.py LINKS FAULT TIMES"""

import os
import signal
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
from harness import Ranks, Setup

import jax_ep
from jax_ep import balance, moe

LINKS, FAULT, TIMES = sys.argv[1], sys.argv[2], int(sys.argv[3])
SETUPS = {"node": Setup("latency"), "hostile": Setup("latency", 2, hostile=True)}
RANKS, SLOTS, TOP_K, TOKENS, HIDDEN, VICTIM, TIMEOUT = 8, 4, 2, 12, 256, 5, 0.5

jax_ep.initialize()
me, ranks = jax.process_index(), Ranks(RANKS, SETUPS[LINKS])
sizes = {"num_experts": RANKS * SLOTS, "top_k": TOP_K, "hidden": HIDDEN, "max_tokens": TOKENS}
group = ranks.group(**sizes, timeout=TIMEOUT, on_lost_rank="continue")
pids = ranks.meet("start", os.getpid())
x = ranks.small_integers(TOKENS, HIDDEN)
plain_ids = ranks.random.integers(RANKS * SLOTS, size=(RANKS, TOKENS, TOP_K), dtype=np.int32)
plain_ids[:, 0, 0] = VICTIM * SLOTS
placement = balance.place(np.ones(16), num_ranks=RANKS, slots_per_rank=SLOTS, survive="rank")
placed_ids = plain_ids % 16


def compiled(function, *arguments):
    """A function of no arguments that returns this rank's results."""
    program = jax.jit(function).lower(*arguments).compile()
    return lambda: jax.tree.map(lambda y: np.float32(y.addressable_data(0))[0], program(*arguments))


def layer_call(ids, placement=None):
    layer = moe.Layer(group, 128, num_experts=None if placement is None else 16)
    arrays = layer.init(jax.random.key(0), placement)
    return compiled(
        lambda arrays, x, ids: layer(*arrays, x, expert_ids=ids)[0], arrays, *ranks.put((x, ids))
    )


def round_trip(x, ids):
    plan = jax_ep.plan(ids, group)
    weights = jnp.full(ids.shape, 2.0)
    return jax_ep.combine(jax_ep.dispatch(x, plan), plan, weights), plan.lost_ranks


plain, placed = layer_call(plain_ids), layer_call(placed_ids, placement)
transfers = compiled(ranks.mapped(round_trip), *ranks.put((x, plain_ids)))
ranks.meet("compile")
for _ in range(3):  # A first run loads kernels and records graphs, which may outlast the timeout.
    plain(), placed(), transfers()
ranks.meet("warm up")
group.readmit()
whole_plain, whole_placed = plain(), placed()
assert np.isfinite([whole_plain, whole_placed]).all()
is_hit = (plain_ids[me] // SLOTS == VICTIM).any(1)
may_be_hit = np.isin(placed_ids[me], placement[VICTIM]).any(1)


def check_plain(is_hit):
    np.testing.assert_array_equal(plain(), np.where(is_hit[:, None], np.nan, whole_plain))


def check_transfers(is_hit):
    y, lost = transfers()
    np.testing.assert_array_equal(y, np.where(is_hit[:, None], np.nan, np.float32(x[me]) * 4))
    assert np.flatnonzero(lost).tolist() == [VICTIM] * int(is_hit.any())


def check_placed(*, meets_the_loss):
    y = placed()
    is_nan = np.isnan(y).all(1) & may_be_hit & meets_the_loss
    np.testing.assert_array_equal(y[~may_be_hit], whole_placed[~may_be_hit])
    np.testing.assert_allclose(y[~is_nan], whole_placed[~is_nan], atol=0.05, rtol=0.02)


def survive(turn):
    checks = [
        lambda: check_placed(meets_the_loss=turn % 3 == 0),
        lambda: check_plain(is_hit),
        lambda: check_transfers(is_hit),
    ]
    for check in checks[turn % 3 :] + checks[: turn % 3]:  # Each kind of call meets the loss.
        check()
        assert group.lost_ranks() == [VICTIM]
    start = time.monotonic()
    check_placed(meets_the_loss=False)
    return time.monotonic() - start


for turn in range(TIMES):
    ranks.meet("lose a rank")  # Or the victim could stop with an earlier call's messages unsent.
    if me != VICTIM:
        seconds = survive(turn)
    elif FAULT == "exits":
        os._exit(3)  # Its GPU is idle. Under MPS, a process must not die while a kernel runs.
    else:
        os.kill(os.getpid(), signal.SIGSTOP)
        assert np.isnan([placed, plain, lambda: transfers()[0]][turn % 3]()).all()
        assert np.isnan(plain()).all()
        assert group.lost_ranks() == [VICTIM]
    if FAULT == "stopped":
        if me == 0:
            os.kill(pids[VICTIM], signal.SIGCONT)
        ranks.meet("readmit")
        group.readmit()
        assert group.lost_ranks() == []
        check_plain(is_hit & False)
        check_transfers(is_hit & False)
        np.testing.assert_array_equal(placed(), whole_placed)
    else:
        group.readmit()  # The victim does not come, so it must stay left out.
        assert group.lost_ranks() == [VICTIM]
        check_placed(meets_the_loss=False)
        check_plain(is_hit)
        check_transfers(is_hit)
if me == 0:
    print(f"A call after the loss took {seconds * 1000:.1f} ms.")
ranks.close()
print("served")
