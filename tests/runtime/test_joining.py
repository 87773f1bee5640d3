"""`jax_ep.initialize` on one host."""

import select
import socket
import subprocess
import sys

import pytest
from commands import Job, launch, script

JOIN = "import jax, jax_ep\njax_ep.initialize()\nprint('one of', jax.process_count())\n"
ALLOCATION = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "8", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
STEP = ALLOCATION | {"SLURM_STEP_NODELIST": "localhost"}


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
