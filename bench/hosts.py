"""Where programs run: two network namespaces joined by a veth, or an emulated guest."""

import contextlib
import os
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass

INTERFACE = "eth0"
SERVER_ADDRESS = "10.99.0.1"
CLIENT_ADDRESS = "10.99.0.2"
KERNEL_PEER = "tests/kernel-peer/kernel-peer"


@dataclass(frozen=True)
class Wire:
    mtu: int = 1500
    segmented: bool = False
    """Whether packets cross one by one. Otherwise a veth passes a sender's batch whole."""
    loss_percent: int = 0


def shell(prefix: list[str], script: str) -> None:
    subprocess.run([*prefix, "sh", "-ec", script], check=True)


def enter(pid: int) -> list[str]:
    return ["nsenter", "--net", "--target", str(pid)]


@contextlib.contextmanager
def namespace() -> Iterator[int]:
    """Yields the pid of a process that holds a new namespace until its input closes."""
    command = ["unshare", "--net", "sh", "-c", "echo; read -r _"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout
        if not holder.stdout.readline():
            raise subprocess.CalledProcessError(holder.wait(), command)
        yield holder.pid


def configure(prefix: list[str], address: str, wire: Wire) -> None:
    steps = [
        "echo reno >/proc/sys/net/ipv4/tcp_congestion_control",
        "ip link set lo up",
        f"ip address add {address}/24 dev {INTERFACE}",
        f"ip link set {INTERFACE} mtu {wire.mtu} up",
    ]
    if wire.segmented:
        steps.append(f"ethtool -K {INTERFACE} tx-udp-segmentation off")
    if wire.loss_percent:
        drop = f"udp dport 4791 numgen random mod 100 < {wire.loss_percent} drop"
        chain = f"chain input {{ type filter hook input priority 0; {drop}; }}"
        steps.append(f"nft 'table inet loss {{ {chain}; }}'")
    shell(prefix, "\n".join(steps))


@contextlib.contextmanager
def hosts(wire: Wire | None) -> Iterator[tuple[list[str], list[str]]]:
    """Yields command prefixes for the server and the client. With no wire, both run here."""
    if wire is None:
        yield [], []
        return
    with namespace() as server, namespace() as client:
        veth = f"{INTERFACE} type veth peer name {INTERFACE} netns {client}"
        shell(enter(server), f"ip link add {veth}")
        configure(enter(server), SERVER_ADDRESS, wire)
        configure(enter(client), CLIENT_ADDRESS, wire)
        # The kernel notices the carrier a moment later, and until then the port is down.
        running = f"until ip link show {INTERFACE} | grep -q 'state UP'; do sleep 0.01; done"
        for host in (server, client):
            shell([*enter(host), "timeout", "10"], running)
        yield enter(server), enter(client)


@contextlib.contextmanager
def guest() -> Iterator[None]:
    """Keeps Linux running under QEMU, with two processors."""
    os.environ["KERNEL_PEER_NAME"] = f"softverbs-bench-{os.getpid()}"
    subprocess.run([KERNEL_PEER, "up", "--cpus", "2", "--mtu", "9000"], check=True)
    try:
        yield
    finally:
        subprocess.run([KERNEL_PEER, "down"], check=False)
