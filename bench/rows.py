"""What is compared with what, and the ratio to reach."""

from dataclasses import dataclass, replace

from hosts import Wire
from programs import Program, cmtime, iperf3, perftest, sockperf, tcp_connect, ucx

KIB = 1 << 10
MIB = 1 << 20


@dataclass(frozen=True)
class Unit:
    name: str
    scale: float = 1
    lower_is_better: bool = False


MICROSECONDS = Unit("us", lower_is_better=True)
MILLIONS_PER_SECOND = Unit("M/s", 1e-6)


def gigabytes_per_second(size: int) -> Unit:
    return Unit("GB/s", size / 1e9)


@dataclass(frozen=True)
class Row:
    name: str
    ours: Program
    theirs: Program
    unit: Unit
    target: float
    """The bound on ours / theirs."""


def send_bandwidth(label: str, size: int, iterations: int) -> Row:
    ours, theirs = perftest("ib_send_bw", size, iterations), ucx("tag_bw", size, iterations)
    return Row(f"send-bw-{label}", ours, theirs, gigabytes_per_second(size), 0.8)


def wire_bandwidth(mtu: int, iterations: int) -> Row:
    wire = Wire(mtu)
    ours, theirs = perftest("ib_write_bw", MIB, iterations, wire), iperf3(MIB, iterations, wire)
    return Row(f"wire-bw-{mtu}", ours, theirs, gigabytes_per_second(MIB), 0.3)


def wire_loss(iterations: int) -> Row:
    # Both are segmented, or a drop would take a whole batch of packets.
    lossy = perftest("ib_write_bw", MIB, iterations, Wire(segmented=True, loss_percent=1))
    lossless = replace(lossy, name="no loss", wire=Wire(segmented=True))
    return Row("wire-bw-loss", lossy, lossless, gigabytes_per_second(MIB), 0.25)


ROWS = [
    Row(
        "send-lat-8",
        perftest("ib_send_lat", 8, 500_000),
        ucx("tag_lat", 8, 500_000),
        MICROSECONDS,
        2,
    ),
    Row(
        "send-rate-8",
        perftest("ib_send_bw", 8, 5_000_000),
        ucx("tag_bw", 8, 5_000_000),
        MILLIONS_PER_SECOND,
        0.5,
    ),
    send_bandwidth("4k", 4 * KIB, 1_000_000),
    send_bandwidth("64k", 64 * KIB, 100_000),
    send_bandwidth("1m", MIB, 8_000),
    Row(
        "write-lat-8",
        perftest("ib_write_lat", 8, 200_000),
        ucx("ucp_put_lat", 8, 200_000, heap=True),
        MICROSECONDS,
        1.1,
    ),
    Row(
        "write-bw-1m",
        perftest("ib_write_bw", MIB, 8_000),
        ucx("ucp_put_bw", MIB, 8_000, heap=True),
        gigabytes_per_second(MIB),
        0.8,
    ),
    Row(
        "read-bw-1m",
        perftest("ib_read_bw", MIB, 8_000),
        ucx("ucp_get", MIB, 8_000),
        gigabytes_per_second(MIB),
        0.8,
    ),
    Row("connect", cmtime(1_000), tcp_connect(1_000), MICROSECONDS, 3),
    # The figures are for each connection, so this is 12 times as long for 10 times as many.
    Row("connect-10k", cmtime(10_000), cmtime(1_000), MICROSECONDS, 1.2),
    Row(
        "wire-send-lat",
        perftest("ib_send_lat", 8, 200_000, Wire()),
        sockperf(1, Wire()),
        MICROSECONDS,
        1.2,
    ),
    Row(
        "wire-write-lat",
        perftest("ib_write_lat", 8, 100_000, Wire()),
        ucx("ucp_put_lat", 8, 100_000, wire=Wire()),
        MICROSECONDS,
        1.2,
    ),
    wire_bandwidth(9000, 5_000),
    wire_bandwidth(1500, 5_000),
    wire_loss(500),
]
