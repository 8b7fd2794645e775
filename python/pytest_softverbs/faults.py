"""Keeping a test's faults from its clean-up and from later tests, however it has given them."""

import os
from collections.abc import Generator
from contextlib import suppress

import pytest

from .run import Refused, Run


class Faults:
    def __init__(self, run: Run) -> None:
        self.run = run
        self._of_suite = [*filter(str.strip, os.environ.get("SOFTVERBS_FAULTS", "").split(";"))]

    def _reset(self) -> None:
        for fault in "clear", *self._of_suite:
            # The run complains of a program that is stopped, which takes the fault later.
            with suppress(Refused):
                self.run.inject(fault)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self) -> Generator[None, None, None]:
        self._reset()
        try:
            return (yield)
        finally:
            self._reset()
