"""Knowing the programs that the running test has started, by a variable that they inherit."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# Unlike PYTEST_CURRENT_TEST, it is unset for the fixtures that outlive the test.
TEST = "SOFTVERBS_TEST"


def begin_test() -> None:
    os.environ[TEST] = uuid.uuid4().hex


@contextmanager
def outside_test() -> Iterator[None]:
    test = os.environ.pop(TEST, "")
    try:
        yield
    finally:
        os.environ[TEST] = test


def end_test(pids: set[int]) -> set[int]:
    """Those of `pids` that the test has started."""
    entry, started = f"{TEST}={os.environ.pop(TEST, 'none')}".encode(), set()
    for pid in pids:
        # It may have ended, or be another user's.
        with suppress(OSError):
            variables = Path(f"/proc/{pid}/environ").read_bytes()
            # A process that is exiting has lost its memory, but has yet to close its device.
            if not variables or entry in variables.split(b"\0"):
                started.add(pid)
    return started
