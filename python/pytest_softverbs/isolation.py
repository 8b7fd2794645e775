"""Running a test in a process of its own, for chaos and the other options of `softverbs run`.

The libraries read their settings when they are loaded. A new process also makes a seed's choices
independent of the tests that came before.
"""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Generator, Iterable
from pathlib import Path

import pytest

from .run import HAS_RUN, prefix
from .verdicts import Verdicts

SEED = "softverbs_seed"
# The name under which `isolated` registers itself.
ISOLATED = "softverbs-isolated"


def chaos(seeds: int | Iterable[int] = (1, 2, 3), kinds: str = "all") -> tuple[list[int], str]:
    """Takes the arguments of the marker. A number of seeds means those from 1."""
    return list(range(1, seeds + 1) if isinstance(seeds, int) else seeds), kinds


def is_isolated(item: pytest.Item) -> bool:
    is_marked = any(map(item.get_closest_marker, ("softverbs_chaos", "softverbs_run")))
    return is_marked and not item.config.pluginmanager.has_plugin(ISOLATED)


def path_of(item: pytest.Item) -> list[str]:
    """Unlike its id, this is the same with and without xdist."""
    return [str(item.path), *item.listnames()[1:]]


def options_of(item: pytest.Item) -> list[str]:
    texts = [text for mark in item.iter_markers("softverbs_run") for text in mark.args]
    options = shlex.split(" ".join(texts))
    if mark := item.get_closest_marker("softverbs_chaos"):
        if not hasattr(item, "callspec"):
            pytest.fail("softverbs_chaos needs a test that can have parameters", pytrace=False)
        _, kinds = chaos(*mark.args, **mark.kwargs)
        options += [f"--chaos={kinds}", f"--seed={item.callspec.params[SEED]}"]
    return options


class Isolation:
    def __init__(self, verdicts: Verdicts) -> None:
        self._verdicts = verdicts

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if mark := metafunc.definition.get_closest_marker("softverbs_chaos"):
            seeds, _ = chaos(*mark.args, **mark.kwargs)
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
        self._verdicts.judge_outside_tests()
        reports: list[pytest.TestReport] = []
        call = pytest.CallInfo.from_call(
            lambda: reports.extend(self._reports(item)), "call", reraise=KeyboardInterrupt
        )
        self._verdicts.forget()
        if call.excinfo:
            end = pytest.CallInfo.from_call(lambda: None, "teardown")
            reports = [pytest.TestReport.from_item_and_call(item, it) for it in (call, end)]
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
            # A pipe would keep us waiting for any server that the test has left running.
            with log.open("w") as output:
                status = subprocess.call(
                    [*run, sys.executable, "-m", "pytest_softverbs.isolated", folder],
                    cwd=config.invocation_params.dir,
                    env={**os.environ, HAS_RUN: "1"},
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                )
            if status != 0 or not outcome.exists():
                end = f"status {status}" if status >= 0 else f"signal {-status}"
                printed = log.read_text(errors="replace")
                pytest.fail(f"under `{settings}`, pytest ended with {end}\n{printed}", False)
            serialized, of_no_test = json.loads(outcome.read_text())
        self._verdicts.of_no_test += of_no_test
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
