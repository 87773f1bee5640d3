"""`jax-ep launch`, on one host."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from commands import JAX_EP, Job, launch, run, script, start
from typer.testing import CliRunner

from jax_ep._tools import launch as launcher
from jax_ep._tools.cli import app

CPU = launcher.Platform.CPU
WAIT = """
import os, signal, subprocess, sys, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
subprocess.run(["/bin/sh", "-c", "/bin/sleep 120 &"], start_new_session=True)
print("waiting")
if os.environ["JAX_EP_PROCESS_ID"] == sys.argv[1]:
    time.sleep(1)
    sys.exit(7)
time.sleep(120)
"""


def mock_gpu(tmp_path):
    """The variables with which one GPU and MPS seem to be there. MPS keeps a log."""
    script(tmp_path, "#!/bin/sh\necho 'GPU 0: Mock'", "nvidia-smi").chmod(0o755)
    control = f'#!/bin/sh\necho "$CUDA_MPS_PIPE_DIRECTORY $*$(/bin/cat)" >> {tmp_path}/log'
    script(tmp_path, control, "nvidia-cuda-mps-control").chmod(0o755)
    return {"PATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": "0"}


def assert_mps_was_stopped(tmp_path):
    (folder, begin), (same, end) = map(str.split, (tmp_path / "log").read_text().splitlines())
    assert (begin, end, same) == ("-d", "quit", folder)
    assert not Path(folder).exists()


def test_arguments_arrive_intact_and_lines_are_tagged(tmp_path):
    path = script(
        tmp_path, "import json, sys; sys.stdout.write(json.dumps(sys.argv[1:]))", "a b.py"
    )
    arguments = ["-n", "5", "--help", "--", "", "two words", "$HOME", "é", "-m"]
    lines = launch("cpu", 2, path, *arguments).splitlines()
    assert sorted(lines) == [f"[{rank}] {json.dumps(arguments)}" for rank in range(2)]


@pytest.mark.parametrize("form", ["script.py", "-m script", "."])
def test_a_rank_sees_what_plain_python_would_show_it(tmp_path, monkeypatch, capfd, form):
    text = "import atexit, sys\npath = __file__\nmain = lambda: sys.modules['__main__'].path\n"
    text += "atexit.register(lambda: print(__name__, sys.argv, sys.path[0].rstrip('/.'), main()))"
    for name in ("script.py", "__main__.py"):
        script(tmp_path, text, name)
    monkeypatch.chdir(tmp_path)
    subprocess.run([sys.executable, *form.split(), "a"], check=True)
    assert launcher.launch([*form.split(), "a"], 1, platform=CPU, tag_first=False) == 0
    plain, launched = capfd.readouterr().out.replace("/./", "/").splitlines()
    assert launched == plain


def test_the_first_failure_ends_the_job_with_its_status(tmp_path):
    with start("cpu", 3, script(tmp_path, WAIT), 1, timeout=60) as job:
        assert "rank 1 exited with status 7" in job.finish(7)
    job.assert_nothing_is_left()


def test_an_error_ends_the_job_although_the_process_would_wait(tmp_path, capfd):
    path = script(tmp_path, "import atexit, time; atexit.register(time.sleep, 600); {}['key']")
    assert launcher.launch([str(path)], 1, platform=CPU) == 1
    assert capfd.readouterr().err.endswith("was ended. Its error was: KeyError: 'key'\n")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda each: each.name)
def test_no_rank_daemon_or_mps_outlives_the_launcher(tmp_path, number):
    with start("gpu", 2, script(tmp_path, WAIT), "none", **mock_gpu(tmp_path)) as job:
        job.read_until("waiting", 2)
        # The launcher, its agent, two ranks and their daemons.
        job.await_processes(lambda count: count == 6)
        job.process.send_signal(number)
        job.finish(-number if number == signal.SIGKILL else 128 + number)
    job.assert_nothing_is_left(15)
    assert_mps_was_stopped(tmp_path)


def test_a_shared_gpu_gets_a_private_daemon_that_is_stopped_after_a_failure(tmp_path):
    rank = script(
        tmp_path, "import os; print(os.environ['CUDA_MPS_ACTIVE_THREAD_PERCENTAGE']); exit(4)"
    )
    assert "33.3" in launch("gpu", 3, rank, status=4, **mock_gpu(tmp_path))
    assert_mps_was_stopped(tmp_path)
    assert "3 processes need a GPU each, but 1 can be seen" in run(
        [*JAX_EP, "launch", "-n3", rank], status=2, **mock_gpu(tmp_path)
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-n2 python train.py", "There is no script 'python'"),
        ("-n2 --platform=cpu --share-gpu -m this", "--share-gpu needs a GPU"),
        ("-n2 --platform=gpu -m this", "No NVIDIA GPU is visible"),
        ("-m this", "Add -n 8"),
        ("--hosts=localhost --hostfile=a -m this", "Drop one of them"),
        ("--hostfile=/no/file -m this", "/no/file cannot be read: No such file"),
        ("--hosts=localhost,::1 --share-gpu -m this", "--share-gpu is for one host"),
        ("--hosts=localhost:2 -n3 -m this", "-n is 3, but the hosts have 2 slots (localhost: 2)"),
        ("--hosts=me@localhost --ssh=/no/ssh -m this", "There is no program '/no/ssh'"),
        ("-n1 -x NOT_SET -m this", "'NOT_SET' names no variable that is set"),
    ],
)
def test_bad_launches_say_why(arguments, message):
    command = ["launch", *arguments.split()]
    result = CliRunner().invoke(app, command, env={"CUDA_VISIBLE_DEVICES": ""})
    assert (result.exit_code, message in result.output) == (2, True), result.output


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda each: each.name)
def test_a_signal_ends_the_job_while_nobody_reads_its_output(tmp_path, number):
    path = script(tmp_path, "print('begun')\nwhile True: print('x' * 9999)")
    command = ["env", "--default-signal=INT", *JAX_EP, "launch", "-n1", "--platform=cpu", path]
    with Job(command, timeout=60) as job:
        job.read_until("begun")
        time.sleep(1)  # For the pipe to fill.
        job.process.send_signal(number)
        assert job.process.wait(20) == 128 + number
    job.assert_nothing_is_left(10)


def test_output_that_is_lost_fails_the_job(tmp_path):
    command = [*JAX_EP, "launch", "-n1", "--platform=cpu", script(tmp_path, "print('result')")]
    output = run(["sh", "-c", '"$@" > /dev/full', "sh", *command], status=1)
    assert "standard output could not be written (No space left on device)" in output


def test_a_progress_bar_is_shown_as_it_moves(tmp_path):
    path = script(tmp_path, "import time; print('1%', end='\\r'); time.sleep(120)")
    with start("cpu", 1, path, timeout=30) as job:
        assert os.read(job.process.stdout.fileno(), 99) == b"[0] 1%\r"
        assert job.process.poll() is None


def test_importing_the_library_loads_nothing_optional():
    heavy = {"typer", "rich", "flax", "matplotlib", "jax_ep._cuda"}
    check = f"import sys, jax_ep; print({heavy} & set(sys.modules))"
    assert run([sys.executable, "-c", check]).strip() == "set()"
