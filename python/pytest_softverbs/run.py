"""The `softverbs run` around this process: how to start one, and asking it questions."""

import json
import os
import socket
from collections.abc import Iterable
from dataclasses import dataclass
from importlib import metadata
from typing import Any

# Tells a pytest process that its parent is a run of its own.
HAS_RUN = "SOFTVERBS_PYTEST"


class Refused(Exception):
    """The run says what is wrong with a request."""


def prefix(backtrace: bool, *options: str) -> list[str]:
    """The words that put a pytest process in a run. The command is that of our own wheel."""
    files = metadata.files("softverbs") or []
    command = next(str(it.locate()) for it in files if it.name == "softverbs")
    return [command, "run", "--for-pytest", *["--backtrace"] * backtrace, *options, "--"]


@dataclass(frozen=True)
class Finding:
    kind: str
    rule: str
    type: str
    pid: int
    text: str

    @classmethod
    def of(cls, line: dict[str, Any]) -> "Finding":
        """Takes a line of `run --report`."""
        text = line["message"]
        for call in line.get("backtrace", []):
            place = f"{call['file']}:{call['line']}" if call["line"] else call["module"]
            text += f"\n    at {call['function'] or '?'} ({place})"
        return cls(line["kind"], line["rule"], line["type"], line["pid"], text)

    @property
    def names(self) -> set[str]:
        """The values of `--ignore` that cover it."""
        return {self.kind, self.rule, f"{self.kind}:{self.type}", f"{self.rule}:{self.type}"}

    @property
    def leaked(self) -> tuple[int, str, str] | None:
        """Which object has leaked, whatever its state and whenever that was seen."""
        if self.kind != "leak":
            return None
        number = self.text.partition(f" leaked {self.type} ")[2].split(" ")[0]
        return self.pid, self.type, number.rstrip(":")


@dataclass(frozen=True)
class Look:
    findings: list[Finding]
    """Those since the last look."""
    pids: set[int]
    """The run's processes that have a device open."""
    held: list[Finding]
    """A leak for each object of the processes that were asked about."""


class Run:
    """The other end is `crates/cli/src/run/questions.rs`."""

    def __init__(self) -> None:
        self._address = f"\0softverbs-run-{os.environ['SOFTVERBS_RUN']}"
        # Suites patch these, to keep their tests off the network or to fake a file system.
        self._socket, self._open = socket.socket, open

    def _ask(self, question: object) -> Any:
        __tracebackhide__ = True
        with self._socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
            connection.settimeout(None)
            connection.connect(self._address)
            connection.send(json.dumps(question).encode())
            _, descriptors, _, _ = socket.recv_fds(connection, 1, 1)
        if not descriptors:
            raise ConnectionError("the run has not answered")
        with self._open(descriptors[0], "rb") as file:
            answer = json.load(file)
        if "Err" in answer:
            raise Refused(answer["Err"])
        return answer["Ok"]

    def spell(self, *lists: object) -> set[str]:
        """The plain form of each KIND[:TYPE]."""
        return {name for text in lists for name in self._ask({"spell": str(text)})}

    def look(self, holders: Iterable[int]) -> Look:
        answer = self._ask({"findings": list(holders)})
        findings, held = ([*map(Finding.of, answer[key])] for key in ("findings", "held"))
        return Look(findings, set(answer["pids"]), held)

    def inject(self, fault: str) -> None:
        __tracebackhide__ = True
        self._ask({"fault": fault})

    def why(self) -> str:
        return "\n".join(self._ask("why"))
