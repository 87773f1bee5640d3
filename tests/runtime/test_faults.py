"""A failed rank ends the whole job in bounded time, by name, and leaves no process."""

import re
import signal
import time

import pytest
from commands import TESTS, start

FAULTS = TESTS / "runtime/faults.py"
PROCESSES = {"cpu": 2, "gpu": 3}
TIMEOUT = {"cpu": 1, "gpu": 6}
SLACK = 15
KILLED = 128 + signal.SIGKILL
# {v} is the victim.
KERNEL = r"rank \d of group 1, in plan \(call 3\), waited 6 s for rank {v} to "
GOT_KILLED = "jax-ep: rank {v} got SIGKILL"
NO_FOLLOWERS = "jax-ep: rank {v} ended with status 0, but rank 0 did not follow"
NO_JOIN = r"jax-ep: rank {v} ended with status 0 without calling jax_ep.initialize\(\)"
NO_GROUP = r"waited \d s for processes \[{v}\] to make a group"
NO_CLOSE = r"waited \d s for processes \[{v}\] to close a group"

CASES = [  # Moment, fault, status, and the message on each platform.
    ("call-3", "killed", KILLED, GOT_KILLED, f"(?s){KERNEL}.*{GOT_KILLED}"),
    ("call-3", "stopped", 1, "jax-ep: rank {v} stayed stopped by a signal for 1 s", KERNEL),
    ("call-3", "late", 1, None, KERNEL),  # XLA's collectives wait for a rank that is alive.
    ("call-3", "exits-0", 1, NO_FOLLOWERS, KERNEL),
    ("call-3", "skips", 1, NO_FOLLOWERS, KERNEL),
    ("call-3", "exits-3", 3, "jax-ep: rank {v} exited with status 3", None),
    ("before-initialize", "exits-0", 1, NO_JOIN, NO_JOIN),
    ("in-initialize", "killed", KILLED, GOT_KILLED, GOT_KILLED),
    ("before-group", "late", 1, NO_GROUP, NO_GROUP),
    ("in-group", "killed", KILLED, GOT_KILLED, GOT_KILLED),
    ("before-close", "late", 1, None, NO_CLOSE),  # The xla back end has nothing to close.
]


def on(platform, *values, name=""):
    marks = pytest.mark.gpu if platform == "gpu" else pytest.mark.hosts  # .ci/hosts runs those.
    return pytest.param(platform, *values, marks=marks, id=platform + name)


def faulty_job(platform, moment, fault):
    return start(
        platform, PROCESSES[platform], FAULTS, moment, fault, TIMEOUT[platform], timeout=90
    )


def assert_ended_in_time(job, platform):
    job.assert_nothing_is_left(SLACK)
    seconds = time.time() - float(re.search(r"fault at (\S+)", job.output)[1])
    print(f"Every process had ended {seconds:.1f} s after the fault.")
    assert seconds < TIMEOUT[platform] + SLACK


@pytest.mark.parametrize(
    ("platform", "moment", "fault", "status", "message"),
    [
        on(platform, moment, fault, status, message, name=f"-{fault}-{moment}")
        for moment, fault, status, *messages in CASES
        for platform, message in zip(("cpu", "gpu"), messages, strict=True)
        if message
    ],
)
def test_a_failed_rank_is_named_and_ends_the_job(platform, moment, fault, status, message):
    with faulty_job(platform, moment, fault) as job:
        output = job.finish(status)
    assert_ended_in_time(job, platform)
    assert re.search(message.format(v=PROCESSES[platform] - 1), output)


@pytest.mark.parametrize("platform", [on("cpu"), on("gpu")])
def test_a_killed_launcher_ends_the_job(platform):
    with faulty_job(platform, "call-3", "late") as job:
        job.read_until("fault at")
        time.sleep(TIMEOUT[platform] - 1)  # As in faults.py, no kernel is killed while it runs.
        commands = list(job.processes().values())
        assert commands.count(b"sleep\x00120\x00") == PROCESSES[platform]
        assert any(b"mps-control" in each for each in commands) == (platform == "gpu")
        job.process.kill()
        job.finish(-signal.SIGKILL)
    assert_ended_in_time(job, platform)
