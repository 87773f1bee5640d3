"""Jobs across three hosts. .ci/hosts runs these."""

import contextlib
import json
import re
import signal
import sys
import time

import pytest
from cluster import NAMES, Cluster
from commands import TESTS, Job, environment, run

pytestmark = pytest.mark.hosts
TRAIN = [TESTS / "runtime/scripts.py", "train"]
HOSTS = ["--hosts", ",".join(NAMES)]
DESCRIBE = """
import json, os, socket, sys
names = "XLA_ODD", "ASKED", "GIVEN", "SECRET"
print(json.dumps([socket.gethostname(), os.getcwd(), sys.argv[1:], *map(os.getenv, names)]))
print(os.environ["JAX_COORDINATOR_ADDRESS"], file=sys.stderr)
"""
# It stands in for a rank of a group with a timeout of 1 s, and starts much sooner.
WAIT = """
import os, signal, subprocess, sys, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
subprocess.run(["sh", "-c", "sleep 120 &"], start_new_session=True)
os.write(int(os.environ["JAX_EP_NOTES"].split()[1]), b'{"timeout": 1}\\n')
print("waiting", os.getpid())
time.sleep(120)
"""
SERVE = """
import os, sys, time, jax, jax_ep
from jax_ep._job.launcher_notes import Deadline
jax_ep.initialize()
if (rank := jax.process_index()) == 1:
    Deadline(1)  # The launcher would bear a host's silence for ten minutes.
print("serving")
while rank == 1 or not os.path.exists(sys.argv[1]):
    time.sleep(0.1)
print("served")
"""
# It stands in for the client library, and answers what JAX's detector asks of the API server.
KUBERNETES = """
from types import SimpleNamespace as Record
owners = [Record(controller=True, kind="Job")]
metadata = Record(labels={"job-name": "train"}, owner_references=owners)
pod = Record(metadata=metadata, spec=Record(subdomain="pods"))
job = Record(metadata=Record(name="train", labels={}), spec=Record(parallelism=3))
config = Record(load_incluster_config=lambda: None)
client = Record(
    CoreV1Api=lambda: Record(list_namespaced_pod=lambda **_: Record(items=[pod])),
    BatchV1Api=lambda: Record(read_namespaced_job=lambda **_: job),
    exceptions=Record(ApiException=OSError),
)
"""


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path) as cluster:
        yield cluster.start()
        # A job's own check cannot see the agents, whose environment comes from sshd.
        deadline = time.monotonic() + 10
        while left := [each for each in cluster.guests() if not each.startswith(b"sshd")]:
            assert time.monotonic() < deadline, left
            time.sleep(0.1)


@pytest.fixture
def waiting(cluster, tmp_path):
    (tmp_path / "wait.py").write_text(WAIT)
    with cluster.launch(*HOSTS, tmp_path / "wait.py") as job:
        job.read_until("waiting", 3)
        # Each host has an ssh, a rank and the rank's daemon.
        job.await_processes(lambda count: count >= 3 * len(NAMES))
        yield job


def assert_trained(*jobs):
    output = "".join(job.finish() for job in jobs)
    reports = re.findall(r"(node\d, one of \d+), trained: loss (\S+) to ([\d.e-]+)", output)
    # A rank that joined no job would train as well, alone.
    assert sorted(who for who, _, _ in reports) == [f"{host}, one of 3" for host in NAMES]
    assert all(float(last) < float(first) / 1e4 for _, first, last in reports)
    for job in jobs:
        job.assert_nothing_is_left()


def assert_trained_with(cluster, variables):
    """Starts a rank on each host, as a scheduler would, with `variables(rank, host)`."""
    with contextlib.ExitStack() as stack:
        jobs = [
            Job(cluster.on(host, sys.executable, *TRAIN), JAX_PLATFORMS="cpu", **variables(n, host))
            for n, host in enumerate(NAMES)
        ]
        assert_trained(*map(stack.enter_context, jobs))


def test_training_over_ssh(cluster, tmp_path):
    (tmp_path / "hostfile").write_bytes(b"\xef\xbb\xbfalias0 slots=1\r\n\r\nnode1 # a\r\nnode2\r\n")
    with cluster.launch("--hostfile", tmp_path / "hostfile", *TRAIN) as job:
        assert_trained(job)


def test_training_under_mpirun(cluster):
    with cluster.mpirun("--host", ",".join(NAMES), sys.executable, *TRAIN) as job:
        assert_trained(job)


def test_training_under_mpich(cluster):
    with cluster.mpiexec("-hosts", ",".join(NAMES), "-n", 3, sys.executable, *TRAIN) as job:
        assert_trained(job)


def test_training_under_srun(cluster):
    step = {"SLURM_JOB_ID": "7", "SLURM_STEP_NODELIST": "node[0-2]", "SLURM_LOCALID": "0"}
    step |= {"SLURM_NTASKS": "24", "SLURM_STEP_NUM_TASKS": "3"}
    assert_trained_with(cluster, lambda rank, _: step | {"SLURM_PROCID": str(rank)})


def test_training_in_an_indexed_kubernetes_job(cluster, tmp_path):
    (tmp_path / "kubernetes.py").write_text(KUBERNETES)
    with (tmp_path / "hosts").open("a") as hosts:
        hosts.write("192.0.2.2 train-0.pods\n")
    account = "/var/run/secrets/kubernetes.io/serviceaccount"
    for host in NAMES:
        mount = "mount -t tmpfs none /var/run"
        cluster.shell(host, f"{mount} && mkdir -p {account} && echo lab > {account}/namespace")
    pod = {"KUBERNETES_SERVICE_HOST": "localhost"}
    pod["PYTHONPATH"] = f"{tmp_path}:{environment()['PYTHONPATH']}"
    assert_trained_with(
        cluster, lambda rank, host: pod | {"JOB_COMPLETION_INDEX": str(rank), "HOSTNAME": host}
    )


def test_the_coordinator_listens_at_one_address(cluster, tmp_path):
    text = "import subprocess, jax_ep; jax_ep.initialize(); subprocess.run(['ss', '-Hltn'])"
    (tmp_path / "look.py").write_text(text)
    with cluster.launch("--hosts", "node0,node1", tmp_path / "look.py") as job:
        addresses = re.findall(r"\[0\] LISTEN +\d+ +\d+ +(\S+):(\d+)", job.finish())
    hosts = [host.strip("[]").removeprefix("::ffff:") for host, port in addresses if port != "22"]
    assert hosts == ["192.0.2.2"]


def test_a_host_whose_name_is_loopback_never_listens_on_every_interface(cluster, tmp_path):
    """Debian names a host so. Slurm names another host, which shows the way; Open MPI does not."""
    own = (tmp_path / "hosts").read_text().replace("192.0.2.2 node0", "127.0.1.1 node0")
    (tmp_path / "debian").write_text(own)
    cluster.shell("node0", f"mount --bind {tmp_path}/debian /etc/hosts")
    code = "from jax_ep._job.cluster import find_membership as find; "
    code += "print(find().coordinator_addresses()[1])"
    command = cluster.on("node0", sys.executable, "-c", code)
    slurm = {"SLURM_JOB_ID": "7", "SLURM_STEP_NODELIST": "node[0-1]", "SLURM_NTASKS": "2"}
    assert "192.0.2.2:" in run(command, **slurm, SLURM_PROCID="0", SLURM_LOCALID="0")
    mpi = {f"OMPI_COMM_WORLD_{name}": "0" for name in ("RANK", "LOCAL_RANK")}
    mpi |= {"OMPI_COMM_WORLD_SIZE": "2", "PMIX_NAMESPACE": "prterun-node0-7@1"}
    assert "only as a loopback address" in run(command, status=1, **mpi)


def test_a_rank_that_raises_under_mpirun_ends_the_job(cluster):
    script = [sys.executable, TESTS / "runtime/faults.py", "call-3", "raises", 600]
    with cluster.mpirun("--host", "node0,node1", *script) as job:
        output = job.finish(1)
    job.assert_nothing_is_left(5)
    assert time.time() - float(re.search(r"fault at (\S+)", output)[1]) < 15
    assert "ZeroDivisionError" in output


def test_every_host_gets_the_arguments_the_folder_and_the_variables_that_matter(cluster, tmp_path):
    (script := tmp_path / "it's a $cript.py").write_text(DESCRIBE)
    arguments = ["", "a b", "'\"`id`$(id);|*~\\", "two\nlines", "é\udcff", "--hosts", "x" * 99999]
    options = ["--hosts", "node1:2,node2,node0", "-x", "ASKED", "--env", "GIVEN=a=b"]
    variables = {"XLA_ODD": "$x 'y'\n", "ASKED": "1", "SECRET": "2"}
    with cluster.launch(*options, script, *arguments, at="node1", **variables) as job:
        output = job.finish()
    for rank, host in enumerate(["node1", "node1", "node2", "node0"]):
        secret = "2" if host == "node1" else None  # The launcher's own host needs no ssh.
        wanted = [host, str(TESTS.parent), arguments, variables["XLA_ODD"], "1", "a=b", secret]
        assert f"[{rank}] {json.dumps(wanted)}\n" in output
        assert f"[{rank}] 192.0.2.3:" in output


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=lambda each: each.name)
def test_nothing_outlives_the_launcher_on_any_host(waiting, number):
    waiting.process.send_signal(number)
    waiting.finish(-number if number == signal.SIGKILL else 128 + number)
    waiting.assert_nothing_is_left(10)


def test_a_killed_rank_is_named_with_its_host(cluster, waiting):
    cluster.shell("node2", "kill -9 " + re.search(r"\[2\] waiting (\d+)", waiting.output)[1])
    assert "jax-ep: rank 2 on node2 got SIGKILL" in waiting.finish(128 + signal.SIGKILL)
    waiting.assert_nothing_is_left()


def test_a_host_that_drops_off_the_network_is_named_and_ends_its_own_ranks(cluster, waiting):
    time.sleep(1.5)  # For the timeout to reach the agents.
    cluster.shell("login", "ip link set node1 down")
    start = time.monotonic()
    assert "jax-ep: host node1, with rank 1, was silent for 6 s" in waiting.finish(1)
    waiting.assert_nothing_is_left(10)
    assert time.monotonic() - start < 1 + 15


def test_a_job_keeps_going_without_a_host_whose_connections_never_close(cluster, tmp_path):
    (tmp_path / "serve.py").write_text(SERVE)
    with cluster.launch(*HOSTS, "--keep-going", tmp_path / "serve.py", tmp_path / "stop") as job:
        job.read_until("serving", 3)
        time.sleep(1.5)  # For the timeout to reach the agents.
        cluster.shell("login", "ip link set node1 down")
        job.read_until("host node1, with rank 1, was silent for 6 s. The job keeps going.")
        (tmp_path / "stop").touch()
        output = job.finish(1)
    assert sorted(re.findall(r"\[(\d)\] served", output)) == ["0", "2"]
    assert output.endswith("and the job kept going without rank 1 on node1.\n")
    job.assert_nothing_is_left(10)


def test_no_rank_starts_if_a_host_refuses(cluster, tmp_path):
    (tmp_path / "wait.py").write_text(WAIT)
    with cluster.launch("--hosts", "node1,login", tmp_path / "wait.py", at="node0") as job:
        output = job.finish(1)
    assert "Connection refused" in output
    assert "jax-ep: ssh could not reach login." in output
    assert "waiting" not in output
    job.assert_nothing_is_left()
