"""`jax-ep doctor`: finds what would stop or slow the kernels, and says what to do about it."""

import socket
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from rich.console import Console

from jax_ep._job.rendezvous import Rendezvous
from jax_ep._ops.group import Group
from jax_ep._tools.doctor import gpus, job, nics, report, software
from jax_ep._tools.doctor.findings import Finding, Level, as_notes, some
from jax_ep._tools.doctor.machine import Machine
from jax_ep._tools.doctor.probe import AXIS, Load, Probe
from jax_ep._tools.doctor.survey import Grid, Survey, Surveyor
from jax_ep._tools.launch import Platform

_TIMEOUT_SECONDS = 120
# Latency mode's buffers grow with the ranks, so the large load takes throughput mode.
_GPU_LOADS = Load("latency", 1, 256, chain=32), Load("throughput", 2048, 3584, chain=8)
_CPU_LOADS = Load("latency", 1, 256, chain=2), Load("throughput", 64, 1024, chain=2)


def examine(platform: Platform | None, console: Console, machine: Machine | None = None) -> bool:
    """Says whether nothing stops the kernels. Every process calls it, and the first prints."""
    machine = machine or Machine()
    try:
        jax.devices()
    except (RuntimeError, AssertionError) as error:  # JAX asserts if it finds no back end at all.
        findings = [
            *software.check_versions({0: software.versions()}),
            *check_host(machine, Platform.GPU, on_gpu=False, spans_hosts=False),
            Finding(Level.ERROR, "JAX", f"It could not start on {socket.gethostname()}. {error}"),
        ]
        for finding in findings:
            report.show_finding(finding, console)
        return False
    console.quiet = jax.process_index() > 0
    return _Examination(platform, console, machine).run()


def check_host(
    machine: Machine, platform: Platform | None, *, on_gpu: bool, spans_hosts: bool
) -> list[Finding]:
    kernels = list(software.check_kernels(spans_hosts=spans_hosts))
    if on_gpu:
        kernels += software.check_experts(jax.local_devices())
    if platform is Platform.CPU:
        return [*as_notes(kernels), Finding(Level.NOTE, "GPUs", "Not checked: --platform is cpu.")]
    count = gpus.count(machine)
    if not (count or on_gpu or platform):
        text = "This host has no NVIDIA GPU. The kernels need one; the xla back end does not."
        return [*as_notes(kernels), Finding(Level.NOTE, "GPUs", text)]

    findings = [*kernels, *gpus.check_driver(machine, software.cuda_major())]
    if not on_gpu:
        remedy = (
            "With a working driver, install `jax_ep[cuda12]` or `jax_ep[cuda13]`, and see that "
            "JAX_PLATFORMS and CUDA_VISIBLE_DEVICES hide no GPU. To check the CPU alone, run "
            "`jax-ep doctor --platform cpu`."
        )
        text = f"JAX has no GPU. This host shows {count or 'none'}."
        findings.append(Finding(Level.ERROR, "GPUs", text, remedy))
    network = [*gpus.check_imex(machine), *nics.check(machine, count)]
    return findings + ([*network, *nics.check_bootstrap()] if spans_hosts else as_notes(network))


class _Examination:
    def __init__(self, platform: Platform | None, console: Console, machine: Machine) -> None:
        self._platform, self._console, self._machine = platform, console, machine
        self._rendezvous = Rendezvous(_TIMEOUT_SECONDS)
        self._levels: Counter[Level] = Counter()
        self._on_gpu = jax.default_backend() == "gpu"
        self._process_hosts = self._rendezvous.gather("name their hosts", socket.gethostname())
        # A lone process's CPU devices are make-believe, so they are probed only on request.
        lone_cpu = jax.default_backend() == "cpu" and jax.process_count() == 1
        devices = jax.devices()[:1] if lone_cpu and platform is not Platform.CPU else jax.devices()
        self._mesh = Mesh(np.array(devices), (AXIS,))
        self._hosts = [self._process_hosts[device.process_index] for device in devices]

    def run(self) -> bool:
        self._check_setup()
        if self._levels[Level.ERROR]:
            self._say([Finding(Level.NOTE, "traffic", "None is sent until the errors are mended.")])
        else:
            self._check_links()
        errors, warnings = self._levels[Level.ERROR], self._levels[Level.WARNING]
        self._console.print(f"\n{errors} error(s), {warnings} warning(s).")
        self._rendezvous.gather("finish")  # The first process to fail ends the others.
        return not errors

    def _say(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            self._levels[finding.level] += 1
            report.show_finding(finding, self._console)

    def _check_setup(self) -> None:
        hosts = list(self._process_hosts.values())
        size = (
            f"{self._mesh.size} rank(s) on {jax.devices()[0].device_kind}, "
            f"in {len(hosts)} process(es) on {len(set(hosts))} host(s)"
        )
        self._say([Finding(Level.OK, "job", size)])
        self._say(job.check_hosts(hosts) if self._on_gpu else [])
        versions = self._rendezvous.gather("compare versions", software.versions())
        self._say(software.check_versions(versions))

        own: list[Finding] = []
        if hosts.index(socket.gethostname()) == jax.process_index():
            spans = len(set(hosts)) > 1
            own = check_host(self._machine, self._platform, on_gpu=self._on_gpu, spans_hosts=spans)
        found = self._rendezvous.gather("check their hosts", own)
        self._say(merge({hosts[process]: each for process, each in found.items() if each}))

    def _check_links(self) -> None:
        for number, load in enumerate(_GPU_LOADS if self._on_gpu else _CPU_LOADS):
            try:
                group = load.group(self._mesh, _TIMEOUT_SECONDS)
            except (ValueError, RuntimeError) as error:
                self._say([Finding(Level.ERROR, "group", str(error))])
                return
            with group:
                node = group._connection.ranks_per_node if group._connection else self._mesh.size
                if number == 0:
                    self._say(self._check_transport(group, node))
                surveyor = Surveyor(
                    Probe(self._mesh, group, load), Grid(self._mesh.size, node), self._rendezvous
                )
                self._show(load, surveyor.run(find_slow=self._on_gpu))

    def _check_transport(self, group: Group, ranks_per_node: int) -> Iterable[Finding]:
        if not group._connection:
            alike = " They send every row to every rank, so pairs time alike."
            text = f"{group.transport}.{alike * (group.num_ranks > 1)}"
            yield Finding(Level.NOTE, "transport", text)
            return
        yield job.check_peer_access(self._hosts, ranks_per_node)
        if ranks_per_node == group.num_ranks:
            remedy = "To try it, run the doctor on two hosts, with a process for each GPU."
            yield Finding(Level.NOTE, "IBGDA", "Not in use: the job is one node.", remedy)
        else:
            networks = self._rendezvous.gather("name their networks", group._connection.network)
            yield job.check_ibgda(networks)

    def _show(self, load: Load, survey: Survey) -> None:
        if survey.seconds and load.mode == "latency":
            title = f"Latency in us, to dispatch {load.bytes} bytes"
            report.show_matrix(title, survey, lambda seconds: seconds * 1e6, self._console)
        elif survey.seconds:
            title = f"Bandwidth in GB/s, dispatching {load.bytes / 1e6:.1f} MB"
            report.show_matrix(title, survey, lambda time: load.bytes / time / 1e9, self._console)
        self._say(report.verdicts(load.mode, survey, self._hosts))


def merge(by_host: dict[str, list[Any]]) -> list[Finding]:
    """Says each thing once, with the hosts on which it holds unless that is all of them."""
    holders = defaultdict(list)
    for host, findings in by_host.items():
        for level, *words in findings:
            holders[Finding(Level(level), *words)].append(host)
    topics = [finding.topic for finding in holders]
    return [
        each if len(hosts) == len(by_host) else each._replace(text=f"On {some(hosts)}: {each.text}")
        for each, hosts in sorted(holders.items(), key=lambda item: topics.index(item[0].topic))
    ]
