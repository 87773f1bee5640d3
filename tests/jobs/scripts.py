"""What the ranks of a test's job do. Usage: scripts.py FUNCTION [ARGUMENT]..."""

import functools
import os
import sys
import time
from pathlib import Path

import jax
import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

from harness import Ranks, layer
from oracle import DenseLayer

import jax_ep

SMALL = {"num_experts": 4, "top_k": 2, "hidden": 8, "max_tokens": 8}


def disagree(ranks, field, *values):
    try:
        ranks.group(**SMALL | {field: int(values[jax.process_index()])})
    except ValueError as error:
        print(f"raised: {error}")
    _check_layer(ranks, ranks.group(**SMALL))


def make_a_group_alone(ranks):
    if jax.process_index() == 1:
        time.sleep(60)
    try:
        jax_ep.Group(ranks.mesh, "ep", timeout=1, **SMALL)
    except TimeoutError as error:
        print(f"raised: {error}", flush=True)
        os._exit(3)


def use_the_cache(ranks, folder):
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    events = []
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
    _check_layer(ranks, ranks.group(**SMALL))
    print(f"hits: {events.count('/jax/compilation_cache/cache_hits')}")


def run_a_layer(ranks):
    _check_layer(ranks, ranks.group(**SMALL | {"hidden": 4096, "max_tokens": 300}), 300, 4096)


def arrive_late(ranks, timeout):
    group = ranks.group(timeout=float(timeout), **SMALL)
    inputs = ranks.layer_inputs(group, 8, 2, 8)
    program = ranks.compile(functools.partial(layer, group))
    program.lower(*inputs).compile()
    ranks.meet("start")
    time.sleep(5 * (jax.process_index() == 1))
    ranks.assert_equal(program(*inputs), DenseLayer(*inputs).y)
    print("exact")


def swap_two_calls(ranks):
    group = ranks.group(**SMALL)
    program = ranks.compile(lambda ids: jax_ep.plan(ids, group).counts)
    ids = [np.zeros((2, tokens, 2), np.int32) for tokens in (3, 8)]
    for each in ids:
        program(each)
    for each in ids[:: 1 if jax.process_index() else -1]:
        program(each)


def _check_layer(ranks, group, tokens=8, hidden=8):
    inputs = ranks.layer_inputs(group, tokens, 2, hidden)
    ranks.assert_equal(ranks.run(functools.partial(layer, group), *inputs), DenseLayer(*inputs).y)
    print("exact")


if __name__ == "__main__":
    jax_ep.initialize()
    with Ranks(jax.device_count()) as all_ranks:
        globals()[sys.argv[1]](all_ranks, *sys.argv[2:])
