"""Groups that span processes."""

import re

import pytest
from commands import TESTS, launch

SCRIPTS = TESTS / "runtime/scripts.py"


@pytest.mark.parametrize("platform", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_processes_that_disagree_all_raise_and_can_go_on(platform):
    output = launch(platform, 2, SCRIPTS, "disagree", "max_tokens", 8, 16)
    assert output.count("`max_tokens` is 8 in process 0 but 16 in process 1") == 2
    assert output.count("exact") == 2


@pytest.mark.parametrize("platform", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_processes_get_groups_while_they_trace(platform):
    output = launch(platform, 2, SCRIPTS, "get_groups_while_tracing")
    assert output.count("`max_tokens` is 64 in process 0 but 128 in process 1") == 2


@pytest.mark.parametrize(
    ("platform", "processes"), [("cpu", 2), pytest.param("gpu", 8, marks=pytest.mark.gpu)]
)
def test_a_layer_loads_trains_and_rebalances_in_a_job(platform, processes):
    output = launch(platform, processes, SCRIPTS, "train_and_serve_a_layer")
    assert output.count("followed") == processes


def test_a_bad_option_in_one_process_raises_in_all():
    output = launch("cpu", 2, SCRIPTS, "disagree", "num_experts", 4, 5)
    assert "[0] raised: In process 1: `num_experts` is 5" in output
    assert "[1] raised: `num_experts` is 5" in output


def test_meetings_go_on_after_a_missed_one():
    output = launch("cpu", 2, SCRIPTS, "miss_a_meeting")
    assert "waited 0.5 s for processes [1] to be on time" in output
    assert output.count("raised:") == 2


@pytest.mark.hosts
def test_a_rank_may_outlast_the_timeout_of_a_closed_group():
    assert launch("cpu", 2, SCRIPTS, "work_on_alone").count("saved") == 2


# On CPU, jax 0.12.1 hangs in its own collectives when one process of several has a cached program.
@pytest.mark.parametrize(
    ("platform", "processes"), [("cpu", 1), pytest.param("gpu", 2, marks=pytest.mark.gpu)]
)
def test_a_later_job_loads_the_program_from_the_compilation_cache(platform, processes, tmp_path):
    first, second = (launch(platform, processes, SCRIPTS, "use_the_cache", tmp_path) for _ in "12")
    assert "[0] hits: 0" in first
    assert "[0] hits: 1" in second
    assert second.count("exact") == processes


@pytest.mark.parametrize(
    ("platform", "processes"), [("cpu", 2), pytest.param("gpu", 8, marks=pytest.mark.gpu)]
)
def test_the_demo_learns_and_matches_the_dense_layer(platform, processes):
    output = launch(platform, processes, TESTS.parent / "examples/train_moe.py", "--steps", 20)
    losses = [float(loss) for loss in re.findall(r"^\[0\] +\d+ +(\d\.\d+)", output, re.MULTILINE)]
    assert ("cuda back end" in output) == (platform == "gpu")
    assert len(losses) == 3
    assert losses[2] < losses[1] < losses[0] / 2


@pytest.mark.gpu
def test_a_late_rank_is_named_unless_the_timeout_covers_it():
    output = launch("gpu", 2, SCRIPTS, "arrive_late", 2, status=1)
    assert "rank 0 of group 1, in plan (call 1), waited 2 s for rank 1" in output
    assert "exact" not in output
    assert launch("gpu", 2, SCRIPTS, "arrive_late", 30).count("exact") == 2


@pytest.mark.gpu
def test_calls_in_different_orders_are_a_named_mismatch():
    output = launch("gpu", 2, SCRIPTS, "swap_two_calls", status=1)
    assert re.search(r"in plan \(call 3\), met rank \d in plan with other shapes", output)


def test_closing_one_group_leaves_the_deadline_of_another():
    output = launch("cpu", 2, SCRIPTS, "stop_after_closing_another_group", status=1, timeout=60)
    assert "rank 1 stayed stopped by a signal for 2 s" in output


@pytest.mark.gpu
def test_eight_sms_are_enough():
    output = launch("gpu", 2, SCRIPTS, "run_a_layer", CUDA_MPS_ACTIVE_THREAD_PERCENTAGE="6.25")
    assert output.count("exact") == 2
