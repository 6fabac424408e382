"""The real NIXL under the UCX variables that clusters set for MPI. Each case has processes of its own."""

import logging.handlers
import os
import re
import subprocess
import sys

import psutil
import pytest

import fng
from fng import address
from fng.hosts import two_hosts
from seats import over
from sysfs import Machine

SIZES = 100, 50_000, 1 << 20
FOR_RDMA = 'For RDMA, use transport="auto".'


def exchange(rank, open_grid, variables, folder=None):
    """Returns the warnings and where this rank listens, or the error."""
    if folder:
        machine = Machine(folder / f"machine {rank}")
        machine.card(machine.host_bridge(), "mlx5_0", interface="cable")
        machine.card(machine.host_bridge(), "mlx5_1", link_layer="Ethernet", interface="cable")
    os.environ |= variables
    before = dict(os.environ)
    logging.getLogger("fng").addHandler(handler := logging.handlers.BufferingHandler(100))
    try:
        with open_grid(2 << 20) as grid:
            sockets = psutil.Process().net_connections()
            for turn, size in enumerate(SIZES, 1):
                grid.put(address(1 - rank, 64 + sum(SIZES[: turn - 1])), bytes([turn]) * size)
                grid.signal(address(1 - rank, 0), turn)
            grid.wait(0, len(SIZES), source=1 - rank)
            assert grid.read(64, sum(SIZES)) == b"".join(bytes([turn]) * size for turn, size in enumerate(SIZES, 1))
    except fng.SetupError as error:
        return str(error)
    finally:
        assert dict(os.environ) == before
    warnings = " ".join(record.getMessage().removeprefix(f"Rank {rank}: ") for record in handler.buffer)
    return warnings, {each.laddr.ip for each in sockets if each.status == "LISTEN"}


@pytest.mark.quick
@pytest.mark.parametrize(
    ("variables", "warning"),
    [
        (
            {"UCX_TLS": "rc,sm,self,cuda_copy", "UCX_NET_DEVICES": "mlx5_0:1,mlx5_1:1", "UCX_IB_GID_INDEX": "3"},
            "NIXL uses TCP, although UCX_TLS is 'rc,sm,self,cuda_copy'. "
            f"NIXL uses TCP on lo, although UCX_NET_DEVICES is 'mlx5_0:1,mlx5_1:1'. {FOR_RDMA}",
        ),
        ({"UCX_TLS": "^tcp", "UCX_MODULES": "^ib,cuda"}, f"NIXL uses TCP, although UCX_TLS is '^tcp'. {FOR_RDMA}"),
        ({"UCX_TLS": "^cuda_ipc", "UCX_NET_DEVICES": "all", "UCX_PROTO_ENABLE": "n", "UCX_RNDV_THRESH": "8192"}, ""),
        ({"UCX_TLS": "", "UCX_NET_DEVICES": "^mlx5_0:1", "UCX_TCP_RX_SEG_SIZE": "8k"}, ""),
    ],
    ids=["for RDMA", "against TCP", "tuned for MPI", "odd"],
)
def test_it_starts_on_loopback_and_says_what_it_does_not_follow(tmp_path, variables, warning):
    assert over("nixl", tmp_path, 2, exchange, variables) == [(warning, {"127.0.0.1"})] * 2


@pytest.mark.parametrize(("port", "where"), [("mlx5_0:1", "cable"), ("mlx5_1:1", "cable"), ("mlx5_2:1", "every")])
def test_between_hosts_an_rdma_port_gives_way_to_its_interface(tmp_path, port, where):
    with two_hosts() as hosts:
        results = over("nixl", tmp_path, 2, exchange, {"UCX_NET_DEVICES": port}, tmp_path, hosts=hosts)
    for host, (warning, addresses) in zip(hosts, results, strict=True):
        assert warning.startswith(f"NIXL uses TCP on {where}")
        assert addresses == {host.address} | ({"127.0.0.1"} if where == "every" else set())


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("UCX_NET_DEVICES", "eth77", "network device 'eth77' is not available, please use one or more of:.*'lo'"),
        ("UCX_TCP_PORT_RANGE", "many", "Invalid value for PORT_RANGE: 'many'"),
    ],
)
def test_where_it_cannot_start_all_ranks_get_the_reason_from_its_log(tmp_path, name, value, reason):
    for message in over("nixl", tmp_path, 2, exchange, {name: value}):
        assert re.search(f"NIXL cannot start UCX. Its log says: {reason}.* Correct or unset {name}.$", message)


START = """
import os, fng
from fng.transports import nixl, shm
try:
    print("It starts.", nixl.Endpoint(shm.SharedMemory(0, 4096, sparse=False).heap, [], loopback=True).notice)
except fng.SetupError as error:
    print(error)
os._exit(0)  # UCX's module for RDMA may crash at exit
"""


@pytest.mark.parametrize(
    ("modules", "outcome"), [({}, "It starts. $"), ({"UCX_MODULES": "^cuda"}, "GPU.s. are present.*Add cuda_copy")]
)
def test_tcp_alone_on_a_host_with_a_gpu(tmp_path, modules, outcome):
    """NIXL looks for a GPU in sysfs, so in a mount namespace it sees a made-up one. With UCX's RDMA, UCX_TLS counts."""
    (tmp_path / "0000:3b:00.0").mkdir()
    for name, text in ("vendor", "0x10de"), ("class", "0x030200"):
        (tmp_path / "0000:3b:00.0" / name).write_text(text)
    command = ["unshare", *["--map-root-user"] * (os.geteuid() != 0), "--mount", "sh", "-c"]
    command += ['mount --bind "$0" /sys/bus/pci/devices && exec "$@"', tmp_path, sys.executable, "-uc", START]
    done = subprocess.run(command, env=os.environ | modules | {"UCX_TLS": "tcp"}, capture_output=True, text=True)
    assert re.search(outcome, done.stdout), done.stdout + done.stderr
