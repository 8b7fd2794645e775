"""Failing the test that has caused a finding, or the session if no test has."""

import gc
import os
import sys
from collections.abc import Generator, Iterable
from dataclasses import dataclass, field
from time import sleep
from typing import Any

import pytest

from . import lineage
from .run import Finding, Refused, Run

# A program that fails in a loop has a thousand.
MOST_LINES = 50
# In tenths of a second, for a program that a test has told to end but has not waited for.
STEPS_TO_END = 20


@dataclass
class Case:
    """What is known of the test that is running."""

    accepted: set[str] = field(default_factory=set)
    awaited: set[str] = field(default_factory=set)
    has_passed_so_far: bool = True


class Verdicts:
    def __init__(self, run: Run, ignored: set[str]) -> None:
        self.run, self._ignored = run, ignored
        self._case = Case()
        self._unjudged: list[Finding] = []
        # This process's objects: those of imports, those of fixtures that outlive a test, and
        # those that a test has answered for.
        self._of_imports: set[object] = set()
        self._of_fixtures: set[object] = set()
        self._of_tests: set[object] = set()
        # The processes that have a device open, and those of them that a test has answered for.
        self._pids: set[int] = set()
        self._left_running: set[int] = set()
        self._has_workers = False
        self.of_no_test: list[str] = []

    def _look(self, *programs: int) -> list[Finding]:
        """Fetches findings. Returns a leak for each object of this process and of `programs`."""
        look = self.run.look([os.getpid(), *programs])
        for it in look.findings:
            if not (it.leaked in self._of_tests or it.leaked and it.pid in self._left_running):
                self._unjudged.append(it)
        # Numbers begin again once the process has closed every device.
        for objects in self._of_imports, self._of_fixtures, self._of_tests:
            objects.intersection_update(it.leaked for it in look.held)
        self._pids = look.pids
        self._left_running &= look.pids
        return look.held

    def _left_besides(self, known: set[object]) -> list[Finding]:
        if all(it.leaked in known for it in self._look()):
            return []
        gc.collect()
        return [it for it in self._look() if it.leaked not in known]

    def _left_in_programs(self) -> list[Finding]:
        """What the test's programs hold if they outlive it. A later test must not be blamed."""
        programs = lineage.end_test(self._pids)
        held: list[Finding] = []
        # Steps are counted, since a test may have frozen the clock.
        for _ in range(STEPS_TO_END):
            if not programs:
                break
            sleep(0.1)
            held = [it for it in self._look(*programs) if it.pid in programs]
            programs &= self._pids
        self._left_running |= programs
        return held

    def _judge(self, case: Case) -> list[str]:
        findings, self._unjudged = self._unjudged, []
        case.awaited.difference_update(*(it.names for it in findings))
        return [it.text for it in findings if it.names.isdisjoint(case.accepted | self._ignored)]

    def judge_outside_tests(self) -> None:
        self._look()
        self.of_no_test += self._judge(Case())

    def forget(self) -> None:
        """Drops what has come since the last look, which an inner run has judged."""
        self._look()
        self._unjudged.clear()

    def pytest_collection_finish(self) -> None:
        self._of_imports.update(it.leaked for it in self._look())
        self.judge_outside_tests()

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: "pytest.FixtureDef[object]"
    ) -> Generator[None, object, object]:
        if fixturedef.scope == "function":
            return (yield)
        before = {it.leaked for it in self._look()}
        try:
            with lineage.outside_test():
                return (yield)
        finally:
            self._of_fixtures |= {it.leaked for it in self._look()} - before

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        lineage.begin_test()
        self._case.awaited = self._marked(item, "softverbs_expect")
        self._case.accepted = self._marked(item, "softverbs_ignore") | self._case.awaited

    def _marked(self, item: pytest.Item, name: str) -> set[str]:
        names: set[str] = set()
        for mark in item.iter_markers(name):
            try:
                if mark.kwargs or not mark.args:
                    raise Refused('expected findings, such as "leak:cq" or "cq-size"')
                names |= self.run.spell(*mark.args)
            except Refused as error:
                raise pytest.fail.Exception(f"{name}: {error}", pytrace=False) from None
        return names

    # Outermost, so that xfail sees our failure like any other.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        text, failure = listing(self._problems(item, call)), None
        if text and (not call.excinfo or call.excinfo.errisinstance(pytest.skip.Exception)):
            fail = pytest.CallInfo.from_call(lambda: pytest.fail(text, pytrace=False), call.when)
            call.excinfo = failure = fail.excinfo
        report = yield
        if text and call.excinfo is not failure:
            report.sections.append(("softverbs findings", text))
        if report.failed:
            report.sections.append(("softverbs why", self.run.why()))
        # Nothing else shows that a unittest case has failed or skipped.
        self._case.has_passed_so_far &= call.excinfo is failure
        if call.when == "teardown":
            self._case = Case()
        return report

    def _problems(self, item: pytest.Item, call: pytest.CallInfo[None]) -> list[str]:
        case = self._case
        if call.when == "setup":
            return []
        if call.when == "call":
            self._look()
            return self._judge(case)

        known = self._of_imports | self._of_fixtures | self._of_tests
        if isinstance(item, pytest.Function):
            # pytest lets go of the fixtures' values only after this report.
            item.funcargs = {}
        left = self._left_besides(known)
        self._of_tests.update(it.leaked for it in left)
        left += self._left_in_programs()
        # A test that has ended early never came to its clean-up.
        if not case.has_passed_so_far or call.excinfo:
            return self._judge(case)
        self._unjudged += left
        problems = self._judge(case)
        return problems + [
            f"expected a finding of {it}, but none came" for it in sorted(case.awaited)
        ]

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._has_workers = True
        # A worker that has crashed has no output.
        self.of_no_test += getattr(node, "workeroutput", {}).pop("softverbs", [])

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        # Our run hears the findings of the workers too, and they have judged those.
        if not self._has_workers:
            # The last failure is kept for a debugger, with every object that its test could reach.
            for name in "last_exc", "last_value", "last_traceback":
                vars(sys).pop(name, None)
            left = self._left_besides(self._of_imports | self._of_tests)
            self._unjudged += left
            self.of_no_test += self._judge(Case())
        getattr(session.config, "workeroutput", {})["softverbs"] = self.of_no_test
        if self.of_no_test and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self.of_no_test:
            terminalreporter.section("softverbs findings outside any test", red=True)
            terminalreporter.line(listing(self.of_no_test))


def listing(problems: Iterable[str]) -> str:
    lines = [f"softverbs: {it}" for it in problems]
    if len(lines) > MOST_LINES:
        lines[MOST_LINES:] = [f"softverbs: and {len(lines) - MOST_LINES} more"]
    return "\n".join(lines)
