"""Hosts that are network namespaces, each with its own name and a real sshd. It needs root.

Their network has no way out, and they share this machine's files.
"""

import contextlib
import os
import shlex
import shutil
import subprocess
from pathlib import Path

from commands import JAX_EP, Job

NAMES = ("node0", "node1", "node2")
_ADDRESSES = {name: f"192.0.2.{n}" for n, name in enumerate(("login", *NAMES), 1)}


class Cluster(contextlib.ExitStack):
    """Beside NAMES there is "login", which holds the switch and has no sshd."""

    def __init__(self, folder):
        super().__init__()
        self._folder, self._pids, self._own = folder, {}, set()
        self.ssh = shlex.join([_find("ssh"), "-F", str(folder / "ssh_config")])

    def start(self):
        self._write_files()
        for name in _ADDRESSES:
            self._make_host(name)
        self.shell("login", "ip link add eth0 type bridge")
        for name in NAMES:
            wire = f"ip link add {name} type veth peer name eth0 netns {self._pids[name]}"
            self.shell("login", f"{wire} && ip link set {name} master eth0 up")
        for name, address in _ADDRESSES.items():
            self.shell(name, f"ip address add {address}/24 dev eth0 && ip link set eth0 up")
        for name in NAMES:
            sshd = [_find("sshd"), "-D", "-e", "-f", self._folder / "sshd_config"]
            said = self._keep(self.on(name, *sshd), stderr=subprocess.PIPE).stderr.readline()
            assert b"Server listening" in said, said
        return self

    def guests(self):
        """The commands that run on the hosts in NAMES, beside those that `start` left there."""
        networks = {os.readlink(f"/proc/{self._pids[name]}/ns/net") for name in NAMES}
        found = []
        for path in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if os.readlink(path / "ns/net") in networks and int(path.name) not in self._own:
                    found.append((path / "cmdline").read_bytes())
        return found

    def on(self, name, *command):
        return ["nsenter", "-t", str(self._pids[name]), "-n", "-u", "-m", "-w", *command]

    def shell(self, name, script):
        subprocess.run(self.on(name, "sh", "-c", script), check=True)

    def launch(self, *arguments, at="login", **options):
        command = [*JAX_EP, "launch", "--ssh", self.ssh, "--platform", "cpu", *arguments]
        command = ["env", "--default-signal=INT", *command]  # A background job would ignore it.
        return Job(self.on(at, *command), TF_CPP_MIN_LOG_LEVEL="2", timeout=90, **options)

    def mpirun(self, *arguments, at="node0"):
        command = [_find("mpirun"), "--allow-run-as-root", "--bind-to", "none"]
        command += ["--prtemca", "plm_ssh_agent", self.ssh]
        for name in ("PYTHON*", "JAX_*"):
            command += ["-x", name]
        return Job(self.on(at, *command, *arguments), JAX_PLATFORMS="cpu", timeout=90)

    def mpiexec(self, *arguments):
        """MPICH's, whose launcher Intel MPI has too."""
        (ssh := self._folder / "ssh").write_text(f'#!/bin/sh\nexec {self.ssh} "$@"\n')
        ssh.chmod(0o755)
        command = [_find("mpiexec.hydra"), "-launcher", "ssh", "-launcher-exec", ssh, *arguments]
        return Job(self.on("node0", *command), JAX_PLATFORMS="cpu", timeout=90)

    def _make_host(self, name):
        steps = [
            f"hostname {name}",
            f"mount --bind {shlex.quote(str(self._folder / 'hosts'))} /etc/hosts",
            f"mount --bind {shlex.quote(str(self._folder / 'passwd'))} /etc/passwd",
            "ip link set lo up",
            "echo ready",
            "exec cat",  # It holds the namespaces until its input closes.
        ]
        command = ["unshare", "--net", "--uts", "--mount", "sh", "-c", " && ".join(steps)]
        holder = self._keep(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert holder.stdout.readline() == b"ready\n", "Making namespaces needs root."
        self._pids[name] = holder.pid

    def _keep(self, command, **streams):
        process = self.enter_context(subprocess.Popen(command, **streams))
        self.callback(process.kill)
        self._own.add(process.pid)
        return process

    def _write_files(self):
        folder = self._folder
        for key in ("host_key", "user_key"):
            subprocess.run(
                ["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", folder / key], check=True
            )
        files = {
            "hosts": [f"{a} {n}" for n, a in {"localhost": "127.0.0.1", **_ADDRESSES}.items()],
            "passwd": [f"root:*:0:0::{folder}:/bin/sh", "sshd:*:999:999::/:/bin/false"],
            "known_hosts": ["* " + (folder / "host_key.pub").read_text()],
            "sshd_config": [
                f"HostKey {folder}/host_key",
                f"AuthorizedKeysFile {folder}/user_key.pub",
                "AuthenticationMethods publickey",
                "AddressFamily inet",
                "StrictModes no",
                "PidFile none",
            ],
            "ssh_config": [
                f"IdentityFile {folder}/user_key",
                f"UserKnownHostsFile {folder}/known_hosts",
                "Host alias0",  # A name that only ssh knows.
                "HostName node0",
            ],
        }
        for name, lines in files.items():
            (folder / name).write_text("\n".join(lines) + "\n")


def _find(program):
    path = shutil.which(program)
    assert path, f"{program} is not on PATH. .ci/hosts installs it."
    return path
