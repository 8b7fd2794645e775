"""Knowing who has started each program, by when it appeared and by its parent.

A variable would not do, since a program may be given any environment.
"""

import os
from contextlib import suppress
from typing import Generic, TypeVar

Starter = TypeVar("Starter")


class Lineage(Generic[Starter]):
    def __init__(self) -> None:
        # Suites patch these to fake a file system.
        self._listdir, self._open = os.listdir, open
        self._run_entry = f"SOFTVERBS_RUN={os.environ['SOFTVERBS_RUN']}".encode()
        self._seen = self._all()
        self.starters: dict[int, Starter] = {}

    def _all(self) -> set[int]:
        return {int(name) for name in self._listdir("/proc") if name.isdigit()}

    def _read(self, pid: int, name: str) -> bytes:
        # It may have ended, or be another user's.
        with suppress(OSError), self._open(f"/proc/{pid}/{name}", "rb") as file:
            return file.read()
        return b""

    def _state_and_parent(self, pid: int) -> tuple[bytes, int]:
        state, parent, *_ = self._read(pid, "stat").rpartition(b")")[2].split() or (b"X", b"0")
        return state, int(parent)

    def note_new(self, starter: Starter, of_run: set[int]) -> None:
        """Gives `starter` the programs since the last call, except those of another's program."""
        now = self._all()
        parents = {pid: self._state_and_parent(pid)[1] for pid in now - self._seen}
        self._seen = now

        def note(pid: int) -> None:
            if (parent := parents.pop(pid, None)) is None:
                return
            note(parent)
            if parent in self.starters:
                self.starters[pid] = self.starters[parent]
            elif parent == os.getpid() or pid in of_run or self._is_in_our_run(pid):
                self.starters[pid] = starter

        for pid in list(parents):
            note(pid)

    def _is_in_our_run(self, pid: int) -> bool:
        """For a daemon, which has lost its parent."""
        return self._run_entry in self._read(pid, "environ").split(b"\0")

    def forget_ended(self) -> None:
        """Their numbers may be used again."""
        self.starters = {pid: it for pid, it in self.starters.items() if pid in self._seen}

    def is_running(self, pid: int) -> bool:
        return self._state_and_parent(pid)[0] not in (b"Z", b"X")
