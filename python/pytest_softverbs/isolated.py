"""The process that `isolation` starts: it runs one test, and writes that test's reports."""

import json
import sys
from collections.abc import Generator
from pathlib import Path

import pytest

from .isolation import ISOLATED, NOT_PASSED, path_of

# Workers, debuggers, the cache, coverage and result files are the business of the first process.
OVERRIDES: dict[str, object] = {
    "numprocesses": 0,
    "dist": "no",
    "tx": [],
    "usepdb": False,
    "trace": False,
    "lf": False,
    "stepwise": False,
    "cacheclear": False,
    "no_cov": True,
    "xmlpath": None,
    "log_file_mode": "a",
}


class Isolated:
    def __init__(self, folder: Path, test: list[str]) -> None:
        self.__name__ = ISOLATED
        self._folder, self._test = folder, test
        self._reports: list[pytest.TestReport] = []
        self.outcome: str | None = None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(
        self, early_config: pytest.Config
    ) -> Generator[None, None, None]:
        vars(early_config.known_args_namespace).update(OVERRIDES)
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, int, int]:
        vars(config.option).update(OVERRIDES, basetemp=self._folder / "tmp")
        config.args = self._test[:1]
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = [it for it in items if path_of(it) == self._test][:1]

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reports.append(report)

    def has_passed(self) -> bool:
        """Whatever xfail has made of that. The reports of subtests come before the test's own."""
        calls = [it for it in self._reports if it.when == "call"][-1:]
        return any(it.passed or it.longreprtext.startswith("[XPASS(strict)]") for it in calls)

    def pytest_unconfigure(self, config: pytest.Config) -> None:
        if self._reports and self._reports[-1].when == "teardown":
            serialize = config.hook.pytest_report_to_serializable
            reports = [serialize(config=config, report=it) for it in self._reports]
            verdicts = config.pluginmanager.getplugin("softverbs-verdicts")
            assert verdicts is not None
            self.outcome = json.dumps([reports, verdicts.charges.of_no_test], default=repr)


def main(folder: Path) -> int:
    arguments, sys.path[:], test = json.loads((folder / "job").read_text())
    isolated = Isolated(folder, test)
    status = pytest.main(arguments, [isolated])
    if isolated.outcome is None:
        return status
    (folder / "outcome").write_text(isolated.outcome)
    return 0 if isolated.has_passed() else NOT_PASSED


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
