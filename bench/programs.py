"""How to run each benchmark program, and how to read its result."""

import csv
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

HOST = "127.0.0.1"


@dataclass(frozen=True)
class Program:
    """A server and its client. `read` turns the client's output into one figure.

    The figure is the median one-way time in microseconds for a latency test, and otherwise the
    messages per second over the whole run.
    """

    name: str
    server: list[str]
    client: list[str]
    port: int
    read: Callable[[str], float]
    environment: Mapping[str, str] = field(default_factory=dict)


def perftest(test: str, size: int, iterations: int) -> Program:
    """One of perftest's programs on softverbs, with its default options."""
    latency = test.endswith("_lat")

    def read(output: str) -> float:
        rows = (line.split() for line in output.splitlines())
        row = next(row for row in rows if row[:2] == [str(size), str(iterations)])
        # The fifth column is t_typical[usec], or MsgRate[Mpps].
        return float(row[4]) * (1 if latency else 1e6)

    command = ["softverbs", "run", "--", test, "-F", "-s", str(size), "-n", str(iterations)]
    if not latency:
        # Finding the peak takes time quadratic in the iterations, and we read only the average.
        command.append("--noPeak")
    return Program(test, command, [*command, HOST], 18515, read)


def ucx(test: str, size: int, iterations: int, heap: bool = False) -> Program:
    """ucx_perftest over shared memory. With `heap`, its buffers are private memory, as ours are."""
    column = "50.0_percentile_lat" if test.endswith("_lat") else "overall_mr"

    def read(output: str) -> float:
        table = [line for line in output.splitlines() if line.count(",") > 3]
        return float(next(csv.DictReader(table))[column])

    options = ["-f", "-v", "-t", test, "-s", str(size), "-n", str(iterations)]
    client = ["ucx_perftest", HOST, *options, "-w", str(iterations // 10)]
    environment = {"UCX_TLS": "sm"} | ({"UCX_ALLOC_PRIO": "heap"} if heap else {})
    return Program(f"UCX {test}", ["ucx_perftest"], client, 13337, read, environment)
