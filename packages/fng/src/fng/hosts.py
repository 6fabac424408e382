"""Hosts on this machine, for tests and benchmarks: network namespaces with a virtual cable between them."""

import ctypes
import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from fng._errors import SetupError
from fng._rendezvous import polls

__all__ = ["Host", "linked_hosts", "two_hosts"]

_INTERFACE = "cable"


@dataclass(frozen=True)
class Host:
    """It has its own name and network, and shares this machine's files and processes."""

    name: str
    address: str
    pid: int

    @property
    def prefix(self) -> list[str]:
        """Put this before a command to run it on the host."""
        return [*_as_root_of(self.pid), "--net", "--uts", "--mount", f"--wd={os.getcwd()}"]

    def variables(self, first: "Host") -> dict[str, str]:
        """What a launcher sets on this host, for a job whose rank 0 is on `first`."""
        return {"MASTER_ADDR": first.address, "GLOO_SOCKET_IFNAME": _INTERFACE}

    def enter(self) -> None:
        """Move this process there. It must have only one thread."""
        libc, folder = ctypes.CDLL(None, use_errno=True), os.getcwd()
        for kind in ["user"] * (os.geteuid() != 0) + ["net", "uts", "mnt"]:
            with open(f"/proc/{self.pid}/ns/{kind}") as namespace:
                if libc.setns(namespace.fileno(), 0):
                    raise SetupError(f"Cannot enter {self.name}: {os.strerror(ctypes.get_errno())}.")
        os.chdir(folder)

    def run(self, *command: str) -> None:
        done = subprocess.run([*self.prefix, *command], capture_output=True, text=True)
        if done.returncode:
            raise _refusal(done.stderr)


def two_hosts() -> AbstractContextManager[tuple[Host, ...]]:
    return linked_hosts(2)


@contextmanager
def linked_hosts(count: int) -> Iterator[tuple[Host, ...]]:
    """They end with the block, or with this process. Without root, the kernel must allow user namespaces."""
    if missing := [tool for tool in ("ip", "unshare", "nsenter", "hostname") if not shutil.which(tool)]:
        raise SetupError(
            f"Making test hosts needs the command {missing[0]}. Install iproute2, util-linux and hostname."
        )
    with ExitStack() as holders:
        first = _hold(holders, 1, ["unshare", *["--map-root-user"] * (os.geteuid() != 0)])
        hosts = first, *(_hold(holders, number + 1, [*_as_root_of(first.pid), "unshare"]) for number in range(1, count))
        if count == 2:
            first.run("ip", "link", "add", _INTERFACE, "type", "veth", "peer", _INTERFACE, "netns", str(hosts[1].pid))
        else:
            _through_a_switch(_hold(holders, 0, [*_as_root_of(first.pid), "unshare"]), hosts)
        for host in hosts:
            host.run("ip", "address", "add", f"{host.address}/24", "dev", _INTERFACE)
            host.run("ip", "link", "set", "lo", "up")
            host.run("ip", "link", "set", _INTERFACE, "up")
        # The kernel may take a second to say so, and until then UCX passes the interface over.
        states = [Path(f"/proc/{host.pid}/root/sys/class/net/{_INTERFACE}/operstate") for host in hosts]
        if not any(all(state.read_text() == "up\n" for state in states) for _ in polls(60)):
            raise _refusal("their cable did not come up")
        yield hosts


def _through_a_switch(switch: Host, hosts: tuple[Host, ...]) -> None:
    switch.run("ip", "link", "add", "switch", "up", "type", "bridge")
    for host in hosts:
        switch.run("ip", "link", "add", host.name, "type", "veth", "peer", _INTERFACE, "netns", str(host.pid))
        switch.run("ip", "link", "set", host.name, "master", "switch", "up")


def _hold(holders: ExitStack, number: int, unshare: list[str]) -> Host:
    """Start a process that keeps a host's namespaces until its input ends."""
    name, pipe = f"host{number}", subprocess.PIPE
    # A fresh /sys lists the namespace's own interfaces.
    script = f"mount -t sysfs sys /sys && hostname {name} && echo && exec cat"
    command = [*unshare, "--net", "--uts", "--mount", "sh", "-c", script]
    holder = holders.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, text=True))
    holders.callback(holder.kill)
    assert holder.stdout and holder.stderr
    if not holder.stdout.readline():
        raise _refusal(holder.stderr.read())
    return Host(name, f"192.0.2.{number}", holder.pid)


def _as_root_of(pid: int) -> list[str]:
    return ["nsenter", f"--target={pid}", *["--user", "--preserve-credentials"] * (os.geteuid() != 0)]


def _refusal(output: str) -> SetupError:
    return SetupError(f"Cannot make test hosts ({output.strip()}). Run as root, or allow user namespaces.")
