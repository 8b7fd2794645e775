"""How to run each benchmark program, and how to read its result."""

import csv
import json
import re
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from shutil import which

from hosts import INTERFACE, KERNEL_PEER, SERVER_ADDRESS, Wire

LISTENING_SHIM = Path("target/bench/announce-listen.so").absolute()


def server_address(wire: Wire | None) -> str:
    return SERVER_ADDRESS if wire else "127.0.0.1"


@dataclass(frozen=True)
class Program:
    """A server and its client. `read` turns the client's output into one figure.

    The figure is the median one-way time in microseconds for a latency test, the microseconds
    for each connection of a connection test, and the messages per second for a stream. Programs
    that measure anything else have their own unit, which the row's `Unit` scales.
    """

    name: str
    server: list[str]
    """With none, the client does everything, on both cores."""
    client: list[str]
    port: int | None
    """The server's TCP port. With none, it prints `[listening]` when it is ready."""
    read: Callable[[str], float]
    environment: Mapping[str, str] = field(default_factory=dict)
    wire: Wire | None = None
    server_exits: bool = True
    shares_core: bool = False
    in_guest: bool = False


def perftest(
    test: str,
    size: int,
    iterations: int,
    wire: Wire | None = None,
    *options: str,
    mean: bool = False,
) -> Program:
    """One of perftest's programs on softverbs."""
    latency = test.endswith("_lat")

    def read(output: str) -> float:
        rows = (line.split() for line in output.splitlines())
        row = next(row for row in rows if row[:2] == [str(size), str(iterations)])
        # The fifth column is t_typical[usec], and the sixth t_avg[usec]. A stream's message rate
        # is in whole messages a second, too coarse for huge ones, so take its MiB/s.
        return float(row[5 if mean else 4]) if latency else float(row[3]) * 2**20 / size

    # Quiet, or the report of a CQ that perftest leaks would land in the middle of its table.
    command = ["softverbs", "run", "-q", "--", test, "-F", "-s", str(size), "-n", str(iterations)]
    command += options
    if not latency:
        # Finding the peak takes time quadratic in the iterations, and we read only the average.
        command.append("--noPeak")
    return Program(test, command, [*command, server_address(wire)], 18515, read, wire=wire)


def in_guest(program: Program, on_rxe: bool) -> Program:
    """Both ends of a perftest in an emulated guest, on softverbs or on Linux's software device."""
    ours, line = program.server[:4], program.server[4:]
    ours[0] = str(which(ours[0]))
    server = shlex.join([*line, "-d", "rxe0", "-x", "1"] if on_rxe else [*ours, *line])
    listening = "until ss -Hltn sport 18515 | grep -q .; do sleep 0.1; done"
    script = f"taskset 1 {server} >/dev/null & {listening}; taskset 2 {server} 10.77.0.11; wait"
    client = [KERNEL_PEER, "guest", "sh", "-c", script]
    return replace(program, name="rxe (emulated)", server=[], client=client, in_guest=True)


def named_figure(name: str) -> Callable[[str], float]:
    """Reads a line NAME=VALUE."""
    return lambda output: float(re.findall(f"^{name}=(.*)", output, re.MULTILINE)[0])


def scale(test: str, count: int, figure: str, *options: str, program: str = "scale") -> Program:
    """One figure of `scale.c` or `load.c`, with these options of `softverbs run`."""
    client = ["softverbs", "run", "-q", *options, "--", program, test, str(count)]
    return Program(f"{count:,} of them", [], client, None, named_figure(figure))


def start_up(options: str = "", runs: int = 20) -> Program:
    """The milliseconds of a run that has to start a broker."""
    run = f"SOFTVERBS_INSTANCE=$$-$i softverbs run {options} -- true"
    loop = f"for i in $(seq {runs}); do {run}; done"
    client = ["bash", "-ec", f"TIMEFORMAT=%R; time {loop}"]
    return Program(options or "run", [], client, None, lambda output: float(output) * 1000 / runs)


def mpi(name: str, *options: str) -> Program:
    """The mean seconds of the tests' MPI program with seeds 1 to 3, which have all three rates."""
    launcher = "mpirun.openmpi --allow-run-as-root --oversubscribe --bind-to none -n 4"
    over_ucx = "--mca pml ucx --mca osc ucx -x UCX_TLS=rc_verbs,ud_verbs"
    run = f"softverbs run -q {shlex.join(options)} --seed $seed -- {launcher} {over_ucx} mpi-checks"
    loop = f"for seed in 1 2 3; do {run} >/dev/null; done"
    client = ["bash", "-ec", f"TIMEFORMAT=%R; time {loop}"]
    return Program(name, [], client, None, lambda output: float(output.split()[-1]) / 3)


def all_to_all(size: int, over_tcp: bool) -> Program:
    """Open MPI with two ranks on each of two nodes. They yield, as they outnumber the cores."""
    launcher = "mpirun.openmpi --allow-run-as-root --bind-to none --host node1:2,node2:2"
    transport = "--mca pml ob1 --mca btl tcp,vader,self" if over_tcp else "--mca pml ucx"
    line = f"softverbs run -q --nodes 2 -- {launcher} --mca mpi_yield_when_idle 1 {transport}"
    client = [*line.split(), str(which("all-to-all")), str(size)]
    return Program("MPI over TCP", [], client, None, named_figure("time"))


def mooncake(protocol: str) -> Program:
    script = str(Path(__file__).with_name("mooncake_stream.py"))
    client = ["softverbs", "run", "-q", "--", "mooncake-python", script, protocol]
    # It takes a device that it finds, whichever protocol is asked for.
    environment = {"MC_FORCE_TCP": "1"} if protocol == "tcp" else {}
    return Program(f"Mooncake {protocol}", [], client, None, named_figure("rate"), environment)


def without_direct_copies(program: Program) -> Program:
    """As under Yama's scope 2, or between containers. UCX has to be told."""
    server, client = (
        ["withhold", "direct-copies", *line] if line else []
        for line in (program.server, program.client)
    )
    environment = {**program.environment, "UCX_TLS": "posix,sysv"}
    return replace(program, server=server, client=client, environment=environment)


def cmtime(connections: int) -> Program:
    """The steps from creating an id to connecting it. A failed connection leaves no result."""
    steps = ("create id", "resolve addr", "resolve route", "create qp", "connect")

    def read(output: str) -> float:
        if "event: " in output or "failure" in output:
            raise ValueError
        totals = dict(re.findall(r"^([a-z ]+?) *: +([\d.]+)", output, re.MULTILINE))
        return sum(float(totals[step]) for step in steps) * 1000 / connections

    server = ["softverbs", "run", "--", "cmtime"]
    client = [*server, "-s", "127.0.0.1", "-c", str(connections)]
    name, environment = f"{connections:,} of them", {"LD_PRELOAD": str(LISTENING_SHIM)}
    return Program(name, server, client, None, read, environment, server_exits=False)


def tcp_connect(connections: int) -> Program:
    """Loopback TCP connections, each of which waits until the server has accepted it."""
    port = 7471
    server = ["tcp_connect", str(port)]
    client = [*server, str(connections)]
    return Program("TCP connect", server, client, port, float, server_exits=False)


def ucx(
    test: str, size: int, iterations: int, heap: bool = False, wire: Wire | None = None
) -> Program:
    """ucx_perftest over shared memory, or TCP on a wire. `heap` buffers are private, like ours."""
    column = "50.0_percentile_lat" if test.endswith("_lat") else "overall_mr"

    def read(output: str) -> float:
        table = [line for line in output.splitlines() if line.count(",") > 3]
        return float(next(csv.DictReader(table))[column])

    options = ["-f", "-v", "-t", test, "-s", str(size), "-n", str(iterations)]
    client = ["ucx_perftest", server_address(wire), *options, "-w", str(iterations // 10)]
    environment = {"UCX_TLS": "tcp", "UCX_NET_DEVICES": INTERFACE} if wire else {"UCX_TLS": "sm"}
    if heap:
        environment["UCX_ALLOC_PRIO"] = "heap"
    return Program(f"UCX {test}", ["ucx_perftest"], client, 13337, read, environment, wire)


def sockperf(seconds: int, wire: Wire | None, polls: bool = True) -> Program:
    """A TCP ping-pong with sockperf's smallest message: 14 bytes."""

    def read(output: str) -> float:
        return float(re.findall(r"percentile 50\.000 = +([\d.]+)", output)[0])

    options = ["-i", server_address(wire), "--tcp", *(["--nonblocked"] if polls else [])]
    server = ["sockperf", "server", *options]
    client = ["sockperf", "ping-pong", *options, "-m", "14", "-t", str(seconds)]
    name = "polled TCP" if polls else "blocking TCP"
    return Program(name, server, client, 11111, read, wire=wire, server_exits=False)


def iperf3(size: int, iterations: int, wire: Wire) -> Program:
    """One TCP stream, written `size` bytes at a time."""

    def read(output: str) -> float:
        return float(json.loads(output)["end"]["sum_received"]["bits_per_second"]) / 8 / size

    options = ["--json", "--length", str(size), "--bytes", str(size * iterations)]
    client = ["iperf3", "--client", SERVER_ADDRESS, *options]
    return Program("TCP", ["iperf3", "--server", "--one-off"], client, 5201, read, wire=wire)
