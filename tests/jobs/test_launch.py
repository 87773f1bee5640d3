"""`jax-ep launch` and `jax_ep.initialize`."""

import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import jax
import pytest
from commands import JAX_EP, environment, launch, run

import jax_ep

WAIT = """
import os, signal, sys, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
print(os.getpid(), flush=True)
if os.environ["JAX_EP_PROCESS_ID"] == sys.argv[1]:
    time.sleep(1)
    sys.exit(7)
time.sleep(120)
"""


def script(tmp_path, text, name="script.py"):
    (path := tmp_path / name).write_text(text)
    return path


def assert_all_end(pids):
    def alive(pid):
        status = Path(f"/proc/{pid}/status")
        return status.exists() and "zombie" not in status.read_text()

    deadline = time.monotonic() + 20
    while any(map(alive, pids)):
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_arguments_arrive_intact_and_lines_are_tagged(tmp_path):
    path = script(
        tmp_path, "import json, sys; sys.stdout.write(json.dumps(sys.argv[1:]))", "a b.py"
    )
    arguments = ["-n", "5", "--help", "--", "", "two words", "$HOME", "é", "-m"]
    lines = launch("cpu", 2, path, *arguments).splitlines()
    assert sorted(lines) == [f"[{rank}] {json.dumps(arguments)}" for rank in range(2)]


def test_the_first_failure_ends_the_job_with_its_status(tmp_path):
    output = launch("cpu", 3, script(tmp_path, WAIT), 1, status=7, timeout=60)
    assert "rank 1 exited with status 7" in output
    assert_all_end([line.split()[1] for line in output.splitlines() if line.startswith("[")])


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda each: each.name)
def test_no_rank_outlives_the_launcher(tmp_path, number):
    command = [*JAX_EP, "launch", "-n2", "--platform=cpu", script(tmp_path, WAIT), "none"]
    with subprocess.Popen(
        command, env=environment(), stdout=subprocess.PIPE, text=True
    ) as launcher:
        pids = [launcher.stdout.readline().split()[1] for _ in range(2)]
        launcher.send_signal(number)
    assert launcher.returncode != 0
    assert_all_end(pids)


def test_a_shared_gpu_gets_a_private_daemon_that_is_stopped_after_a_failure(tmp_path):
    script(tmp_path, "#!/bin/sh\necho 'GPU 0: Mock'", "nvidia-smi").chmod(0o755)
    control = f'#!/bin/sh\necho "$CUDA_MPS_PIPE_DIRECTORY $*$(/bin/cat)" >> {tmp_path}/log'
    script(tmp_path, control, "nvidia-cuda-mps-control").chmod(0o755)
    rank = script(
        tmp_path, "import os; print(os.environ['CUDA_MPS_ACTIVE_THREAD_PERCENTAGE']); exit(4)"
    )
    output = launch("gpu", 3, rank, status=4, PATH=str(tmp_path), CUDA_VISIBLE_DEVICES="0")
    (folder, start), (same, stop) = map(str.split, (tmp_path / "log").read_text().splitlines())
    assert (start, stop, same) == ("-d", "quit", folder)
    assert not Path(folder).exists()
    assert "33.3" in output
    assert "3 processes need a GPU each, but 1 can be seen" in run(
        [*JAX_EP, "launch", "-n3", rank], status=2, PATH=str(tmp_path), CUDA_VISIBLE_DEVICES="0"
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["python", "train.py"], "There is no script 'python'"),
        (["--platform=cpu", "--share-gpu", __file__], "--share-gpu needs a GPU"),
        (["--platform=gpu", __file__], "No NVIDIA GPU is visible"),
    ],
)
def test_bad_launches_say_why(arguments, message):
    assert message in run([*JAX_EP, "launch", "-n2", *arguments], status=2, CUDA_VISIBLE_DEVICES="")


@pytest.mark.parametrize(
    ("variables", "method"),
    [
        ({}, None),
        ({"SLURM_NTASKS": "8"}, None),
        ({"SLURM_NTASKS": "1", "SLURM_STEP_NODELIST": "a"}, None),
        ({"SLURM_NTASKS": "8", "SLURM_STEP_NODELIST": "a"}, "slurm"),
        ({"OMPI_COMM_WORLD_SIZE": "2", "SLURM_NTASKS": "8", "SLURM_STEP_NODELIST": "a"}, "ompi"),
        ({"KUBERNETES_SERVICE_HOST": "a"}, None),
        ({"KUBERNETES_SERVICE_HOST": "a", "JOB_COMPLETION_INDEX": "0"}, "k8s"),
    ],
)
def test_initialize_joins_only_a_job_of_several(monkeypatch, variables, method):
    methods = []
    monkeypatch.setattr("os.environ", variables)
    monkeypatch.setattr(
        jax.distributed,
        "initialize",
        lambda cluster_detection_method: methods.append(cluster_detection_method),
    )
    jax_ep.initialize()
    assert methods == ([method] if method else [])


def test_importing_the_library_loads_no_command_line_tools():
    check = "import sys, jax_ep; print({'typer', 'rich', 'jax_ep._cuda'} & set(sys.modules))"
    assert run([sys.executable, "-c", check]).strip() == "set()"
