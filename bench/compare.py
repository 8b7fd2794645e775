"""Runs softverbs and its peers in turn, each side pinned to a core, and compares them by round.

Exits with 1 if a target is missed, and with 2 if a program fails.
"""

import argparse
import contextlib
import fnmatch
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import chart
from hosts import guest, hosts
from programs import Program
from rows import ROWS, Row

DEADLINE_SECONDS = 60
MOST_STOLEN = 0.05
TCP_LISTEN = "0A"


class ProgramError(Exception):
    pass


class Process:
    def __init__(self, command: list[str], child: subprocess.Popen[bytes], log: Path) -> None:
        self.command, self.child, self.log = command, child, log

    def failure(self, what: str) -> ProgramError:
        return ProgramError(f"{' '.join(self.command)} {what}:\n{self.log.read_text()}")

    def finish(self) -> str:
        try:
            status = self.child.wait(DEADLINE_SECONDS)
        except subprocess.TimeoutExpired:
            raise self.failure(f"is still running after {DEADLINE_SECONDS} s") from None
        if status != 0:
            raise self.failure(f"ended with status {status}")
        return self.log.read_text()

    def result(self, program: Program) -> float:
        try:
            return program.read(self.finish())
        except (StopIteration, LookupError, ValueError):
            raise self.failure("printed no result") from None


@contextlib.contextmanager
def running(
    command: list[str], program: Program, host: list[str], *cores: int
) -> Iterator[Process]:
    pinned = [*host, "taskset", "--cpu-list", ",".join(map(str, cores)), *command]
    environment = {**os.environ, **program.environment}
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(pinned, env=environment, stdout=log, stderr=log) as child,
    ):
        try:
            yield Process(command, child, Path(log.name))
        finally:
            # Unlike SIGKILL, this lets `softverbs run` outlast its program, which holds the port.
            child.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(DEADLINE_SECONDS)
            child.kill()


def is_listening(pid: int, port: int) -> bool:
    for table in Path(f"/proc/{pid}/net").glob("tcp*"):
        for line in table.read_text().splitlines()[1:]:
            _, local, _, state, *_ = line.split()
            if state == TCP_LISTEN and local.endswith(f":{port:04X}"):
                return True
    return False


def is_ready(server: Process, program: Program) -> bool:
    if program.port is None:
        return "[listening]" in server.log.read_text()
    return is_listening(server.child.pid, program.port)


def measure(program: Program, cores: list[int]) -> float:
    if not program.server:
        with running(program.client, program, [], *cores) as client:
            return client.result(program)
    with (
        hosts(program.wire) as (servers_host, clients_host),
        running(program.server, program, servers_host, cores[0]) as server,
    ):
        deadline = time.monotonic() + DEADLINE_SECONDS
        while not is_ready(server, program):
            if server.child.poll() is not None or time.monotonic() > deadline:
                raise server.failure("never listened")
            time.sleep(0.005)
        core = cores[0 if program.shares_core else 1]
        with running(program.client, program, clients_host, core) as client:
            figure = client.result(program)
        if program.server_exits:
            server.finish()
        return figure


def summarise(values: list[float]) -> str:
    return f"{statistics.median(values):.3g} ({min(values):.3g}-{max(values):.3g})"


def print_line(*cells: str) -> None:
    widths = (22, 5, 20, 16, 20, 6, 7, 0)
    line = " ".join(cell.ljust(width) for cell, width in zip(cells, widths, strict=True))
    print(line.rstrip(), flush=True)


def cpu_ticks() -> tuple[int, int]:
    """The time that a hypervisor has withheld from this machine, and all of its time."""
    ticks = [int(field) for field in Path("/proc/stat").read_text().split()[1:9]]
    return ticks[7], sum(ticks)


def compare(row: Row, rounds: int, cores: list[int]) -> float:
    """Prints the row, and returns its ratio, or its figure if it has no peer."""
    ours: list[float] = []
    theirs: list[float] = []
    turns = [(row.ours, ours), *([(row.theirs, theirs)] if row.theirs else [])]
    stolen_before, all_before = cpu_ticks()
    with guest() if row.ours.in_guest else contextlib.nullcontext():
        for _ in range(rounds):
            for program, values in turns:
                values.append(measure(program, cores) * row.unit.scale)
            # Neither always runs on a machine that the other has just warmed.
            turns.reverse()

    # A host can change speed between rounds, and two medians could then come from different speeds.
    pairs = zip(ours, theirs or [1.0] * rounds, strict=True)
    ratio = statistics.median(own / other for own, other in pairs)
    peer = (row.theirs.name, summarise(theirs), f"{ratio:.2f}") if row.theirs else ("", "", "")
    target = verdict = ""
    if row.target is not None:
        target = f"{'<=' if row.unit.lower_is_better else '>='} {row.target:g}"
        verdict = "met" if row.is_met(ratio) else "MISSED"
    stolen_after, all_after = cpu_ticks()
    stolen = (stolen_after - stolen_before) / max(all_after - all_before, 1)
    if stolen > MOST_STOLEN:
        verdict += f" (unreliable: the host took {stolen:.0%} of the CPU)"
    print_line(row.name, row.unit.name, summarise(ours), *peer, target, verdict)
    return ratio


def against_release(row: Row, folder: Path) -> Row:
    """Our side of the row, against the same on another build, which it may trail by a tenth."""
    own = {"PATH": f"{folder}:{os.environ['PATH']}", "SOFTVERBS_INSTANCE": "baseline"}
    environment = {**row.ours.environment, **own}
    theirs = replace(row.ours, name="baseline", environment=environment)
    return replace(row, theirs=theirs, target=1.1 if row.unit.lower_is_better else 0.9, caption="")


def build_folder(name: str) -> Path:
    if not os.access(Path(name) / "softverbs", os.X_OK):
        raise argparse.ArgumentTypeError(f"{name} is not a folder with a softverbs command")
    return Path(name).resolve()


def core_list(text: str) -> list[int]:
    return [int(core) for core in text.split(",")]


def writable(name: str) -> Path:
    """Refuses a bad path before the run, and leaves the file as it is in case the run fails."""
    try:
        Path(name).open("a").close()
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot write {name}: {error.strerror}") from error
    return Path(name)


def main() -> int:
    allowed = sorted(os.sched_getaffinity(0))
    names = [row.name for row in ROWS]
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"patterns for: {' '.join(names)}")
    parser.add_argument("--rounds", type=int, default=5, help="runs of each program (default: 5)")
    parser.add_argument(
        "--cores",
        type=core_list,
        default=allowed[:2],
        metavar="SERVER,CLIENT",
        help="default: the first two",
    )
    parser.add_argument(
        "--chart",
        type=writable,
        metavar="SVG",
        help="draw the rows that compare softverbs with another program",
    )
    parser.add_argument(
        "--baseline",
        type=build_folder,
        metavar="FOLDER",
        help="compare with the softverbs in this folder, instead of the peers",
    )
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if len(options.cores) != 2 or not set(options.cores) <= set(allowed):
        parser.error(f"this needs two cores, out of {allowed}")
    for pattern in options.rows:
        if not fnmatch.filter(names, pattern):
            parser.error(f"{pattern} matches none of: {' '.join(names)}")
    chosen = {name for pattern in options.rows or ["*"] for name in fnmatch.filter(names, pattern)}

    print(f"Median (least-most) of {options.rounds} interleaved runs, on cores {options.cores}\n")
    print_line("row", "unit", "softverbs", "against", "theirs", "ratio", "target", "")
    try:
        rows = [row for row in ROWS if row.name in chosen]
        if options.baseline:
            ours_only = (row for row in rows if not row.ours.in_guest)
            rows = [against_release(row, options.baseline) for row in ours_only]
        results = [(row, compare(row, options.rounds, options.cores)) for row in rows]
    except (ProgramError, subprocess.CalledProcessError) as error:
        print(f"bench: {error}", file=sys.stderr)
        return 2
    if options.chart:
        bars = [(row.caption, row.speed_up(ratio)) for row, ratio in results if row.caption]
        options.chart.write_text(chart.draw(bars))
    return 0 if all(row.is_met(ratio) for row, ratio in results) else 1


if __name__ == "__main__":
    sys.exit(main())
