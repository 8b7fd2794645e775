"""Running a test in a process of its own, for chaos and the other options of `softverbs run`.

The libraries read their settings when they are loaded. A new process also makes a seed's choices
independent of the tests that came before.
"""

import ctypes
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Generator
from functools import partial
from pathlib import Path

import pytest
from _pytest.skipping import evaluate_xfail_marks

from .charges import Charges
from .markers import SEED, chaos_of, options_of
from .run import HAS_RUN, prefix

# The name under which `isolated` registers itself.
ISOLATED = "softverbs-isolated"
# The status of `isolated` if the test has not passed, so that the run demands nothing of it.
NOT_PASSED = 1
# Those of a run that has found fault with the test, or has timed out.
RUN_VERDICTS = (99, 124)
PR_SET_PDEATHSIG = 1


class Ended(pytest.fail.Exception):  # type: ignore[misc,name-defined]
    """The test has failed in a way that its own process could not report."""

    # As for pytest's own, so that the summary has only the name.
    __module__ = "builtins"


def is_isolated(item: pytest.Item) -> bool:
    is_marked = any(map(item.get_closest_marker, ("softverbs_chaos", "softverbs_run")))
    return is_marked and not item.config.pluginmanager.has_plugin(ISOLATED)


def path_of(item: pytest.Item) -> list[str]:
    """Unlike its id, this is the same with and without xdist."""
    return [str(item.path), *item.listnames()[1:]]


def execute(command: list[str], folder: Path, log: Path) -> int:
    """Runs the command, which is told to end if we end or are interrupted first."""
    end_with_us = partial(ctypes.CDLL(None).prctl, PR_SET_PDEATHSIG, int(signal.SIGTERM))
    # A pipe would keep us waiting for any server that the test has left running.
    with (
        log.open("w") as output,
        subprocess.Popen(
            command,
            cwd=folder,
            env={**os.environ, HAS_RUN: "1"},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            preexec_fn=end_with_us,
        ) as run,
    ):
        try:
            return run.wait()
        finally:
            run.terminate()


def apply_xfail(item: pytest.Item, report: pytest.TestReport) -> None:
    xfail = None if item.config.option.runxfail else evaluate_xfail_marks(item)
    if xfail and xfail.raises is None:
        report.outcome, report.wasxfail = "skipped", xfail.reason


class Isolation:
    def __init__(self, charges: Charges) -> None:
        self._charges = charges

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if mark := metafunc.definition.get_closest_marker("softverbs_chaos"):
            try:
                seeds, _ = chaos_of(mark)
            except pytest.fail.Exception:
                # The test will fail for it, and the others can still run.
                return
            if SEED not in metafunc.fixturenames:
                metafunc.fixturenames.append(SEED)
            metafunc.parametrize(SEED, seeds, indirect=True, ids="seed{}".format)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        # Last, so that the other tests' fixtures are set up only once.
        items.sort(key=is_isolated)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_teardown(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, None, None]:
        try:
            return (yield)
        finally:
            # The new process sets up every fixture again, perhaps on the same ports.
            if nextitem and is_isolated(nextitem):
                item.session._setupstate.teardown_exact(None)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> bool | None:
        if not is_isolated(item):
            return None
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        self._charges.judge_outside_tests()
        reports: list[pytest.TestReport] = []
        call = pytest.CallInfo.from_call(
            lambda: reports.extend(self._reports(item)), "call", reraise=KeyboardInterrupt
        )
        self._charges.forget()
        if call.excinfo:
            end = pytest.CallInfo.from_call(lambda: None, "teardown")
            reports = [pytest.TestReport.from_item_and_call(item, it) for it in (call, end)]
            if call.excinfo.errisinstance(Ended):
                apply_xfail(item, reports[0])
        for report in reports:
            report.nodeid = item.nodeid
            item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    def _reports(self, item: pytest.Item) -> list[pytest.TestReport]:
        config, options = item.config, options_of(item)
        settings = f"softverbs run {shlex.join(options)}"
        with tempfile.TemporaryDirectory(prefix="softverbs-") as folder:
            job, outcome, log = (Path(folder, name) for name in ("job", "outcome", "log"))
            arguments = [str(it) for it in config.invocation_params.args]
            job.write_text(json.dumps([arguments, sys.path, path_of(item)]))
            run = prefix(config.option.softverbs_backtrace, *options)
            command = [*run, sys.executable, "-m", "pytest_softverbs.isolated", folder]
            status = execute(command, config.invocation_params.dir, log)
            if status == pytest.ExitCode.NO_TESTS_COLLECTED:
                pytest.fail(
                    f"a new process finds no test {item.name}: "
                    "give its parameters ids that are the same in every process",
                    pytrace=False,
                )
            if status not in (0, NOT_PASSED) or not outcome.exists():
                end = f"status {status}" if status >= 0 else f"signal {-status}"
                printed = log.read_text(errors="replace")
                kind = Ended if status < 0 or status in RUN_VERDICTS else pytest.fail.Exception
                raise kind(f"under `{settings}`, pytest ended with {end}\n{printed}", pytrace=False)
            serialized, of_no_test = json.loads(outcome.read_text())
        self._charges.of_no_test += of_no_test
        restore = config.hook.pytest_report_from_serializable
        reports = [restore(config=config, data=it) for it in serialized]
        for report in reports:
            # JSON has no tuples, and pytest wants one for a skip.
            if isinstance(report.longrepr, list):
                report.longrepr = tuple(report.longrepr)
            report.location = item.location
            if report.failed:
                report.sections.append(("softverbs settings", settings))
        return reports
