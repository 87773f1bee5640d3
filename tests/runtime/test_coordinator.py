"""Who can reach the coordinator of a job on one host, and for how long."""

import socket
import stat
from pathlib import Path

import pytest
from commands import launch, script, start

from jax_ep._core.jax_compat import TAKES_CERTIFICATES

JOIN = "import jax_ep\njax_ep.initialize()\n"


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


def test_the_coordinator_outlasts_every_client_of_the_job(tmp_path):
    # As XLA's GPU client does, each rank keeps its connection after JAX has shut down.
    text = """
import atexit, socket, os, time

@atexit.register  # It runs after JAX's handler, which is registered later.
def poll():
    time.sleep(rank)
    host, _, port = os.environ["JAX_COORDINATOR_ADDRESS"].rpartition(":")
    socket.create_connection((host, int(port))).close()
    print("reached")

import jax, jax_ep
from jax_ep._core.jax_compat import coordination_client
jax_ep.initialize()
rank, client = jax.process_index(), coordination_client()
"""
    output = launch("cpu", 2, script(tmp_path, text), TF_CPP_MIN_LOG_LEVEL="1")
    assert sorted(output.splitlines()) == ["[0] reached", "[1] reached"]


@pytest.mark.gpu
@pytest.mark.quick
def test_a_job_that_leaves_its_group_open_exits_in_silence(tmp_path):
    text = """
import jax, sys
mesh = jax.sharding.Mesh(jax.devices(), ("ep",))
group = jax_ep.Group(mesh, "ep", num_experts=8, top_k=2, hidden=64, max_tokens=8, backend="cuda")
array = jax.numpy.ones(8).block_until_ready()
print("last line", file=sys.stderr)
"""
    output = launch("gpu", 4, script(tmp_path, JOIN + text), TF_CPP_MIN_LOG_LEVEL="1")
    for rank in range(4):
        own = [line for line in output.splitlines() if line.startswith(f"[{rank}] ")]
        assert own[-1] == f"[{rank}] last line"
