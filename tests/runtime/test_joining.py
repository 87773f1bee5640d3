"""`jax_ep.initialize` on one host, and the coordinator that it joins."""

import select
import socket
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from commands import Job, launch, start

from jax_ep._core.jax_compat import TAKES_CERTIFICATES

JOIN = "import jax, jax_ep\njax_ep.initialize()\nprint('one of', jax.process_count())\n"
ALLOCATION = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "8", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
STEP = ALLOCATION | {"SLURM_STEP_NODELIST": "localhost"}


def script(tmp_path, text):
    (path := tmp_path / "script.py").write_text(text)
    return path


def python(**variables):
    return Job([sys.executable, "-c", JOIN], timeout=60, JAX_PLATFORMS="cpu", **variables)


@pytest.mark.parametrize(
    "variables",
    [
        ALLOCATION,
        STEP | {"SLURM_STEP_ID": "4294967290"},
        STEP | {"SLURM_STEP_NUM_TASKS": "1"},
        {"KUBERNETES_SERVICE_HOST": "localhost"},
    ],
    ids=["a batch script", "the shell of salloc", "a step of one task", "a pod of no job"],
)
def test_a_lone_process_waits_for_nobody(variables):
    with python(**variables) as job:
        assert "one of 1" in job.finish()


def test_a_rank_of_an_mpi_launcher_never_trains_alone():
    hydra = {"PMI_SIZE": "2", "PMI_RANK": "0", "MPI_LOCALNRANKS": "2", "MPI_LOCALRANKID": "0"}
    with python(**hydra) as job:
        assert "Install mpi4py, or give every rank JAX_COORDINATOR_ADDRESS" in job.finish(1)


def test_a_worker_does_not_join_as_its_parent(tmp_path):
    text = """
if __name__ == "__main__":
    import multiprocessing, subprocess, sys
    worker = multiprocessing.get_context("spawn").Process(target=print)
    worker.start()
    worker.join()
    assert worker.exitcode == 0
    subprocess.run([sys.executable, "-c", "import jax_ep; jax_ep.initialize()"], check=True)
"""
    output = launch("cpu", 2, script(tmp_path, JOIN + text), timeout=90)
    assert (output.count("one of 2"), output.count("one of 1")) == (2, 2)


def test_a_worker_that_starts_first_leaves_the_rank_to_its_parent(tmp_path):
    text = """
import concurrent.futures, multiprocessing
if __name__ == "__main__":
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(int).result()
"""
    output = launch("cpu", 2, script(tmp_path, text + JOIN), timeout=90)
    assert (output.count("one of 2"), output.count("one of 1")) == (2, 2)


def test_a_command_at_the_prompt_of_srun_pty_is_a_lone_process():
    with subprocess.Popen(["sh"], stdin=subprocess.PIPE) as shell:
        task = STEP | {"SLURM_PTY_PORT": "1", "SLURM_TASK_PID": str(shell.pid)}
        with python(**task) as job:
            assert "one of 1" in job.finish()


def test_ranks_join_directly_whatever_the_proxy(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        address = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        proxies = {"http_proxy": address, "https_proxy": address, "no_proxy": ""}
        assert launch("cpu", 2, script(tmp_path, JOIN), timeout=60, **proxies).count("of 2") == 2
        assert not select.select([proxy], [], [], 0)[0]


@pytest.mark.parametrize("options", [[], ["--coordinator", "localhost"]], ids=str)
def test_on_one_host_the_coordinator_listens_on_loopback_alone(tmp_path, options):
    text = """
import os, pathlib
port = int(os.environ["JAX_COORDINATOR_ADDRESS"].rpartition(":")[2])
for table in pathlib.Path("/proc/net").glob("tcp*"):
    for _, local, _, state, *_ in map(str.split, table.read_text().splitlines()):
        if state == "0A" and local.endswith(f":{port:04X}"):
            print("listens on", local[-13:-5])
"""
    output = launch("cpu", 1, *options, script(tmp_path, JOIN + text))
    assert [line for line in output.splitlines() if "listens" in line] == [
        "[0] listens on 0100007F"
    ]


@pytest.mark.skipif(not TAKES_CERTIFICATES, reason="this jax takes no certificates")
def test_only_the_job_can_read_its_key_and_reach_its_coordinator(tmp_path):
    text = "import os, time\nprint(os.environ['JAX_COORDINATOR_ADDRESS'], "
    text += "os.environ['JAX_MTLS_KEY_FILE'], 'ready')\ntime.sleep(60)"
    with start("cpu", 2, script(tmp_path, JOIN + text)) as job:
        job.read_until("ready", 2)
        _, address, name, _ = next(s for s in job.output.splitlines() if "ready" in s).split()
        key = Path(name)
        assert [stat.S_IMODE(each.stat().st_mode) for each in (key, key.parent)] == [0o600, 0o700]
        secret = key.read_bytes().splitlines()[1]
        for pid, command in job.processes().items():
            assert secret not in command + Path(f"/proc/{pid}/environ").read_bytes()

        # A server of plain HTTP/2 answers the preface with its settings, a frame of type 4.
        with socket.create_connection(("127.0.0.1", int(address.split(":")[1])), 10) as peer:
            peer.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
            assert peer.recv(9)[3:4] != b"\4"
    job.assert_nothing_is_left(10)
    assert not key.parent.exists()
