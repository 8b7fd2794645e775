"""Failing the test that has caused a finding, or the session if no test has."""

import sys
from collections.abc import Generator, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest import SkipTest

import pytest

from .charges import Charges, Party
from .run import Refused, Run

# A program that fails in a loop has a thousand.
MOST_LINES = 50


@dataclass(eq=False)
class Case(Party):
    """What is known of the test that is running."""

    awaited: set[str] = field(default_factory=set)
    is_in_call: bool = False
    has_reached_its_end: bool = False
    has_ended_early: bool = False


class Verdicts:
    def __init__(self, run: Run, ignored: set[str]) -> None:
        self._run = run
        self.charges = Charges(run, ignored)
        self._case = Case()
        self._fixtures: dict[pytest.FixtureDef[object], Party] = {}
        self._has_workers = False

    def pytest_collection_finish(self) -> None:
        self.charges.end_imports()

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: "pytest.FixtureDef[object]", request: pytest.FixtureRequest
    ) -> Generator[None, object, object]:
        if fixturedef.scope == "function":
            return (yield)
        fixture = self._fixtures[fixturedef] = Party(f"fixture {fixturedef.argname}: ")
        # The tests report a wrong marker.
        with suppress(pytest.fail.Exception):
            fixture.accepted = self._marked(request.node, "softverbs_ignore")
        self.charges.enter(fixture)
        try:
            return (yield)
        finally:
            self.charges.leave(fixture)
            # No hook comes before a fixture's teardown, but the last finalizer runs first.
            fixturedef.addfinalizer(partial(self.charges.enter, fixture))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> None:
        # The test may have added finalizers, through a fixture that is a factory.
        for fixturedef, fixture in self._fixtures.items():
            if fixturedef.argname in getattr(item, "fixturenames", ()):
                fixturedef.addfinalizer(partial(self.charges.enter, fixture))

    def pytest_fixture_post_finalizer(self, fixturedef: "pytest.FixtureDef[object]") -> None:
        if fixture := self._fixtures.pop(fixturedef, None):
            self.charges.leave(fixture)
            fixture.has_ended = True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        case = self._case = Case(f"after {item.nodeid}: ")
        self.charges.begin_test(case)
        case.awaited = self._marked(item, "softverbs_expect")
        case.accepted = self._marked(item, "softverbs_ignore") | case.awaited

    def _marked(self, node: pytest.Item | pytest.Collector, name: str) -> set[str]:
        names: set[str] = set()
        for mark in node.iter_markers(name):
            try:
                if mark.kwargs or not mark.args:
                    raise Refused('expected findings, such as "leak:cq" or "cq-size"')
                names |= self._run.spell(*mark.args)
            except Refused as error:
                raise pytest.fail.Exception(f"{name}: {error}", pytrace=False) from None
        return names

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        self._case.is_in_call = True
        try:
            return (yield)
        finally:
            self._case.is_in_call = False

    # Outermost, so that xfail sees our failure like any other.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        case, is_subtest = self._case, self._case.is_in_call
        # A unittest case keeps its outcomes here, and the first is about to replace the call's.
        kept = getattr(item, "_excinfo", None) or []
        ending = kept[0] if kept else call.excinfo
        if not is_subtest:
            case.has_ended_early |= ending is not None
            case.has_reached_its_end |= call.when == "call"
        is_expecting = expects_failure(item)
        text = "" if is_subtest and is_expecting else listing(self._problems(item, call))
        is_surprise = is_expecting and ending and str(ending.value).startswith("Unexpected success")
        is_skip = ending and ending.errisinstance((pytest.skip.Exception, SkipTest))
        is_verdict = text and (not ending or is_skip or is_surprise)
        if is_verdict:
            end = partial(pytest.xfail, text) if is_surprise else partial(pytest.fail, text, False)
            call.excinfo = pytest.CallInfo.from_call(end, call.when).excinfo
            del kept[:1]
        report = yield
        if text and not is_verdict:
            report.sections.append(("softverbs findings", text))
        if report.failed:
            report.sections.append(("softverbs why", self._run.why()))
            case.has_ended_early |= is_subtest and not is_verdict
        if call.when == "teardown":
            self.charges.end_test()
            self._case = Case()
        return report

    def _judge(self) -> list[str]:
        self._case.awaited.difference_update(*(it.names for it in self._case.unjudged))
        return self.charges.judge(self._case)

    def _problems(self, item: pytest.Item, call: pytest.CallInfo[None]) -> list[str]:
        case = self._case
        if call.when == "setup":
            return []
        if call.when == "call":
            self.charges.look()
            return self._judge()

        left = self.charges.left_by_test(partial(let_go_of, item))
        # A test that has ended early never came to its clean-up.
        if case.has_ended_early:
            return self._judge()
        case.unjudged += left
        problems = self._judge()
        # Under --setup-only, nothing could have caused them.
        missing = sorted(case.awaited) if case.has_reached_its_end else []
        return problems + [f"expected a finding of {it}, but none came" for it in missing]

    def pytest_keyboard_interrupt(self) -> None:
        # Nothing has had the chance to clean up.
        self.charges.ignored.add("leak")

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._has_workers = True
        # A worker that has crashed has no output.
        self.charges.of_no_test += getattr(node, "workeroutput", {}).pop("softverbs", [])

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        # Our run hears the findings of the workers too, and they have judged those.
        if not self._has_workers:
            self.charges.end_session(let_go_of_last_failure)
        getattr(session.config, "workeroutput", {})["softverbs"] = self.charges.of_no_test
        if self.charges.of_no_test and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self.charges.of_no_test:
            terminalreporter.section("softverbs findings outside any test", red=True)
            terminalreporter.line(listing(self.charges.of_no_test))


def expects_failure(item: pytest.Item) -> bool:
    """Whether it has `unittest.expectedFailure`."""
    cls = getattr(item, "cls", None)
    holders = cls, getattr(cls, item.name, None)
    return any(getattr(it, "__unittest_expecting_failure__", False) for it in holders)


def let_go_of(item: pytest.Item) -> None:
    """pytest keeps the fixtures' values until after the report, and a method's `self` for ever."""
    if isinstance(item, pytest.Function):
        item.funcargs = {}
        if item.cls:
            # Both are made again on demand.
            for name in "_obj", "_instance":
                vars(item).pop(name, None)


def let_go_of_last_failure() -> None:
    """It is kept for a debugger, with every object that its test could reach."""
    for name in "last_exc", "last_value", "last_traceback":
        vars(sys).pop(name, None)


def listing(problems: Iterable[str]) -> str:
    lines = [f"softverbs: {it}" for it in problems]
    if len(lines) > MOST_LINES:
        lines[MOST_LINES:] = [f"softverbs: and {len(lines) - MOST_LINES} more"]
    return "\n".join(lines)
