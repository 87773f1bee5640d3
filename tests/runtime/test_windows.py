"""The rules for windows, with stand-ins for the GPU's memory and for other machines."""

from types import SimpleNamespace

import pytest

from jax_ep._job.rendezvous import Rendezvous
from jax_ep._runtime import extension
from jax_ep._runtime.process import THIS_PROCESS, World
from jax_ep._runtime.windows import ipc
from jax_ep._runtime.windows.heap import HeapWindows

MIB = 2**20


def test_a_full_gpu_refuses_a_window_that_the_heap_would_grow_for(monkeypatch):
    asked = []
    full_gpu = SimpleNamespace(
        describe_device=lambda _: SimpleNamespace(free_bytes=0),
        heap_allocate=lambda _, size: asked.append(size) or len(asked),
        heap_release=lambda *_: None,
    )
    monkeypatch.setattr(extension, "load", lambda: full_gpu)
    world = World(0, {0: "alpha"}, [True], "IBGDA", spare_bytes=64 * MIB)
    first, second = (HeapWindows(world, Rendezvous(60), 60) for _ in range(2))

    first.allocate([], 40 * MIB)
    with pytest.raises(RuntimeError, match=f"needs {40 * MIB} bytes .* has 0 free"):
        second.allocate([], 40 * MIB)
    assert len(asked) == 1
    first.free()
    second.allocate([], 40 * MIB)
    assert len(asked) == 2


def test_machines_with_one_name_are_different_hosts(monkeypatch):
    identities = {0: ["pod", "boot-a"], 1: ["pod", "boot-a"], 2: ["pod", "boot-b"]}
    job = SimpleNamespace(attempt=lambda *_: identities, gather=lambda _, own: {0: own})
    probe = SimpleNamespace(share=lambda _, processes: processes, free=lambda: None)
    monkeypatch.setattr(ipc, "IpcWindows", lambda _: probe)
    monkeypatch.setattr(THIS_PROCESS, "hosts", None)

    hosts = ipc.survey(job)
    assert hosts.count == 2
    assert hosts.mapped[0] == [0, 1]
