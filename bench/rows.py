"""What is compared with what, and the ratio to reach."""

from dataclasses import dataclass, replace

from hosts import Wire
from programs import (
    Program,
    all_to_all,
    cmtime,
    in_guest,
    iperf3,
    mooncake,
    mpi,
    perftest,
    scale,
    sockperf,
    start_up,
    tcp_connect,
    ucx,
    without_direct_copies,
)

KIB = 1 << 10
MIB = 1 << 20
SIZES = {8: "8", 4 * KIB: "4k", 64 * KIB: "64k", MIB: "1m"}
WORDS = {8: "8 B", 4 * KIB: "4 KiB", 64 * KIB: "64 KiB", MIB: "1 MiB"}
# Ten times the work may take twelve times as much, which leaves room for noise and caches.
LINEAR = 1.2
# UCX does not poll after arming a CQ, so with that kind it sometimes hangs.
CHAOS_FOR_UCX = "--chaos=no-arming"


@dataclass(frozen=True)
class Unit:
    name: str
    scale: float = 1
    lower_is_better: bool = False


MILLISECONDS = Unit("ms", lower_is_better=True)
MICROSECONDS = Unit("us", lower_is_better=True)
GIGABYTES = Unit("GB/s", 1e-9)
KIBIBYTES = Unit("KiB", lower_is_better=True)


def rate(size: int) -> Unit:
    return Unit("M/s", 1e-6) if size == 8 else Unit("GB/s", size / 1e9)


@dataclass(frozen=True)
class Row:
    name: str
    ours: Program
    theirs: Program | None
    unit: Unit
    target: float | None
    """The bound on ours / theirs, or on ours if there is no peer. Without one it is only shown."""
    caption: str = ""
    """For the chart, which leaves out a row that has none."""

    def is_met(self, ratio: float) -> bool:
        if self.target is None:
            return True
        return ratio <= self.target if self.unit.lower_is_better else ratio >= self.target

    def speed_up(self, ratio: float) -> float:
        return 1 / ratio if self.unit.lower_is_better else ratio


def local(test: str, peer: str, size: int, iterations: int, target: float) -> Row:
    _, operation, kind = test.split("_")
    ours, theirs = perftest(test, size, iterations), ucx(peer, size, iterations, "put" in peer)
    what, unit = ("latency", MICROSECONDS) if kind == "lat" else ("stream", rate(size))
    caption = f"One host: {operation.upper()} {what}, {WORDS[size]}, against UCX"
    return Row(f"{operation}-{kind}-{SIZES[size]}", ours, theirs, unit, target, caption)


def with_filled_source(row: Row) -> Row:
    """UCX's put never writes its buffer, so it copies the kernel's one page of zeros."""
    assert row.theirs
    filling = {**row.theirs.environment, "MALLOC_PERTURB_": "7"}
    theirs = replace(row.theirs, environment=filling)
    return replace(row, name=f"{row.name}-data", theirs=theirs, caption="")


def wire_stream(name: str, size: int, iterations: int, mtu: int, target: float) -> Row:
    wire = Wire(mtu)
    ours, theirs = perftest("ib_write_bw", size, iterations, wire), iperf3(size, iterations, wire)
    caption = f"Wire: WRITE stream, {WORDS[size]}, MTU {mtu}, against TCP"
    return Row(name, ours, theirs, rate(size), target, caption)


def wire_loss(iterations: int) -> Row:
    # Both are segmented, or a drop would take a whole batch of packets.
    lossy = perftest("ib_write_bw", MIB, iterations, Wire(segmented=True, loss_percent=1))
    lossless = replace(lossy, name="no loss", wire=Wire(segmented=True))
    return Row("wire-bw-loss", lossy, lossless, rate(MIB), 0.25)


def against_rxe(name: str, program: Program, unit: Unit) -> Row:
    return Row(name, in_guest(program, False), in_guest(program, True), unit, 1)


def tenfold(test: str, usual: int) -> list[Row]:
    def row(figure: str, unit: Unit) -> Row:
        large, small = scale(test, 10 * usual, figure), scale(test, usual, figure)
        return Row(f"{test}-{figure}", large, small, unit, LINEAR)

    return [row("time", MICROSECONDS), row("memory", KIBIBYTES)]


def huge_messages(name: str, test: str, wire: Wire | None) -> Row:
    """Both move the same bytes in all."""

    def per_gigabyte(size: int, iterations: int) -> Program:
        program = perftest(test, size, iterations, wire)
        return replace(program, name="100 MiB", read=lambda text: program.read(text) * size / 1e9)

    return Row(name, per_gigabyte(1024 * MIB, 5), per_gigabyte(100 * MIB, 51), Unit("GB/s"), 0.83)


def one_core(name: str, wire: Wire | None) -> Row:
    """A scheduler's time slice is 750 us or more."""
    program = perftest("ib_send_lat", 8, 5_000, wire, mean=True)
    return Row(name, replace(program, shares_core=True), None, MICROSECONDS, 100)


def under_strict(name: str, program: Program, unit: Unit, target: float) -> Row:
    def strict(line: list[str]) -> list[str]:
        return [*line[:2], "--strict", "--ignore", "leak", *line[2:]]

    checked = replace(program, server=strict(program.server), client=strict(program.client))
    return Row(f"strict-{name}", checked, replace(program, name="unchecked"), unit, target)


def under_load(prefix: str, window: int, *link: str) -> list[Row]:
    """`window` is the most payload that the link has in flight."""

    def load(test: str, count: int, figure: str, *options: str) -> Program:
        return scale(test, count, figure, *link, *options, program="load")

    few = load("busy-qps", 10, "rate")
    starved, alone = (load("beside-starved", count, "latency") for count in (100, 0))
    polling, absent = (load("slow-poller", pause, "rate") for pause in (500, 0))
    far = load("one-stream", 64, "rate", "--fault", "delay=15ms")
    rows = [
        Row("busy-1k", load("busy-qps", 1_000, "rate"), few, GIGABYTES, 0.7),
        Row("busy-10k", load("busy-qps", 10_000, "rate"), few, GIGABYTES, 0.7),
        Row("incast", load("incast", 256, "fairness"), None, Unit("least"), 0.5),
        Row("starved", starved, alone, MICROSECONDS, 2),
        Row("bulk", load("beside-bulk", 1, "latency"), None, MICROSECONDS, 2000),
        Row("poller", polling, replace(absent, name="no polls"), GIGABYTES, 0.8),
        Row("far", far, None, Unit("share", 0.03 / window), 0.7),
    ]
    return [replace(row, name=prefix + row.name) for row in rows]


def in_rings(row: Row) -> Row:
    assert row.theirs
    ours, theirs = without_direct_copies(row.ours), without_direct_copies(row.theirs)
    return Row(f"ring-{row.name}", ours, theirs, row.unit, None)


def on_one_core(row: Row, target: float) -> Row:
    assert row.theirs
    ours, theirs = (replace(it, shares_core=True) for it in (row.ours, row.theirs))
    return Row(f"one-core-{row.name}", ours, theirs, row.unit, target)


def write_with_immediate(target: float) -> Row:
    stream = scale("with-immediate", MIB, "rate", program="load")
    ours = replace(stream, read=lambda output: stream.read(output) / MIB)
    caption = "One host: WRITE with immediate stream, 1 MiB, against UCX"
    return Row("write-imm-bw-1m", ours, ucx("tag_bw", MIB, 8_000), rate(MIB), target, caption)


def mpi_all_to_all(size: int, target: float) -> Row:
    ours, theirs = (all_to_all(size, over_tcp) for over_tcp in (False, True))
    caption = f"Two nodes: MPI all-to-all, {WORDS[size]}, against MPI over TCP"
    return Row(f"mpi-{SIZES[size]}", ours, theirs, MICROSECONDS, target, caption)


LOCAL_ROWS = [
    local("ib_send_lat", "tag_lat", 8, 500_000, 1.25),
    local("ib_send_bw", "tag_bw", 8, 5_000_000, 1),
    local("ib_send_bw", "tag_bw", 4 * KIB, 1_000_000, 1.2),
    local("ib_send_bw", "tag_bw", 64 * KIB, 100_000, 1.2),
    local("ib_send_bw", "tag_bw", MIB, 8_000, 1.6),
    local("ib_write_lat", "ucp_put_lat", 8, 200_000, 0.7),
    local("ib_write_bw", "ucp_put_bw", 8, 1_000_000, 1.5),
    medium_write := local("ib_write_bw", "ucp_put_bw", 64 * KIB, 100_000, 1.2),
    large_write := local("ib_write_bw", "ucp_put_bw", MIB, 8_000, 1.6),
    write_with_immediate(1.6),
    local("ib_read_bw", "ucp_get", 64 * KIB, 100_000, 1.2),
    local("ib_read_bw", "ucp_get", MIB, 8_000, 1.6),
]

ROWS = [
    *LOCAL_ROWS,
    with_filled_source(large_write),
    *map(in_rings, LOCAL_ROWS),
    on_one_core(medium_write, 0.9),
    Row(
        "send-lat-events",
        perftest("ib_send_lat", 8, 100_000, None, "--events"),
        sockperf(1, None, polls=False),
        MICROSECONDS,
        1.1,
        "One host: SEND latency with events, 8 B, against blocking TCP",
    ),
    Row(
        "two-threads",
        scale("threads", 2, "rate", program="load"),
        replace(scale("threads", 1, "rate", program="load"), name="one thread"),
        GIGABYTES,
        1.7,
    ),
    Row(
        "mooncake",
        mooncake("rdma"),
        mooncake("tcp"),
        GIGABYTES,
        2,
        "One host: Mooncake, 1 MiB, against its TCP transport",
    ),
    mpi_all_to_all(8, 1),
    mpi_all_to_all(MIB, 1.5),
    Row(
        "connect",
        cmtime(1_000),
        tcp_connect(1_000),
        MICROSECONDS,
        3,
        "One host: connect, against TCP",
    ),
    Row(
        "wire-send-lat",
        perftest("ib_send_lat", 8, 200_000, Wire()),
        sockperf(1, Wire()),
        MICROSECONDS,
        1,
        "Wire: SEND latency, 8 B, against polled TCP",
    ),
    Row(
        "wire-write-lat",
        perftest("ib_write_lat", 8, 100_000, Wire()),
        ucx("ucp_put_lat", 8, 100_000, wire=Wire()),
        MICROSECONDS,
        0.8,
        "Wire: WRITE latency, 8 B, against UCX over TCP",
    ),
    Row(
        "wire-bw-8",
        perftest("ib_write_bw", 8, 640_000, Wire(), "--post_list", "64"),
        ucx("tag_bw", 8, 200_000, wire=Wire()),
        rate(8),
        10,
        "Wire: WRITE lists, 8 B, against UCX over TCP",
    ),
    wire_stream("wire-bw-4k", 4 * KIB, 400_000, 9000, 2),
    wire_stream("wire-bw-9000", MIB, 5_000, 9000, 0.45),
    wire_stream("wire-bw-1500", MIB, 5_000, 1500, 0.4),
    wire_loss(500),
    against_rxe("rxe-send-lat", perftest("ib_send_lat", 8, 1_000), MICROSECONDS),
    against_rxe("rxe-write-bw", perftest("ib_write_bw", 64 * KIB, 500), rate(64 * KIB)),
    Row("connect-10k", cmtime(10_000), cmtime(1_000), MICROSECONDS, LINEAR),
    *tenfold("qps", 1_000),
    Row("qps-idle", scale("qps", 10_000, "memory"), None, KIBIBYTES, 16),
    Row("qps-latency", scale("qps", 10_000, "trip"), scale("qps", 0, "trip"), MICROSECONDS, 1.2),
    *tenfold("regions", 10_000),
    *tenfold("mesh", 8),
    huge_messages("huge-send", "ib_send_bw", None),
    huge_messages("huge-write", "ib_write_bw", None),
    huge_messages("huge-wire", "ib_write_bw", Wire(9000)),
    one_core("one-core", None),
    one_core("one-core-wire", Wire()),
    under_strict("lat", perftest("ib_send_lat", 8, 500_000), MICROSECONDS, 2),
    under_strict("send", perftest("ib_send_bw", 64 * KIB, 100_000), rate(64 * KIB), 0.5),
    under_strict("write", perftest("ib_write_bw", 64 * KIB, 100_000), rate(64 * KIB), 0.5),
    Row(
        "chaos-mpi",
        mpi("chaos", CHAOS_FOR_UCX),
        mpi("no chaos"),
        Unit("s", lower_is_better=True),
        5,
    ),
    *under_load("load-", 512 * KIB),
    *under_load("load-udp-", MIB, "--link", "udp"),
    Row(
        "load-memory",
        scale("all-to-all", 64, "memory", program="load"),
        None,
        Unit("MiB", lower_is_better=True),
        512,
    ),
    Row("crowd", scale("crowd", 8, "trip"), None, MICROSECONDS, 200),
    Row("idle", scale("idle", 2, "time"), None, Unit("%", lower_is_better=True), 0.1),
    Row("start-up", start_up(), None, MILLISECONDS, 20),
    Row("nodes-4", start_up("--nodes 4"), None, MILLISECONDS, 300),
    Row("nodes-64", start_up("--nodes 64", 3), start_up("--nodes 4"), MILLISECONDS, 20),
]
