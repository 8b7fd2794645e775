"""What a suite sees of the plugin: its options, markers and fixtures.

Every pytest in the environment loads this module, so it must load in old ones too.
"""

from __future__ import annotations

import os
import shlex
import sys
from collections.abc import Callable, Generator, Sequence
from typing import Any

import pytest

from .run import HAS_RUN, Refused, Run, prefix

MARKERS = [
    "softverbs_ignore(*findings): accept these findings, such as 'leak:cq' or 'cq-size'.",
    "softverbs_expect(*findings): accept these findings, and fail unless each comes.",
    "softverbs_chaos(seeds=(1, 2, 3), kinds='all'): run the test under chaos, once for each seed.",
    "softverbs_run(options): run the test with options of `softverbs run`, such as '--link udp'.",
]

# The variable is taken away at once, since a pytest that a test starts needs a run of its own.
has_run = os.environ.pop(HAS_RUN, None) is not None


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("softverbs")
    group.addoption(
        "--softverbs",
        action="store_true",
        help="Run on softverbs, and fail each test that leaks or misuses RDMA objects",
    )
    group.addoption(
        "--softverbs-ignore",
        action="append",
        default=[],
        metavar="KIND[:TYPE]",
        help="Accept these findings in the whole suite, such as leak:cq or cq-size",
    )
    group.addoption(
        "--softverbs-backtrace",
        action="store_true",
        help="Show where each leaked object was created, and where each wrong call was made",
    )


# The capture plugin's hook is a wrapper too, and redirects the streams that we must pass on.
@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None, None, None]:
    """Starts again inside a run, since libraries can be preloaded only when a process starts."""
    options = early_config.known_args_namespace
    if options.softverbs and not has_run:
        if int(pytest.__version__.split(".")[0]) < 8:
            raise pytest.UsageError(f"--softverbs needs pytest 8, and this is {pytest.__version__}")
        if sys.argv[0] in ("", "-"):
            raise pytest.UsageError("--softverbs restarts Python, so it cannot be typed into it")
        command = [*prefix(options.softverbs_backtrace), sys.executable, *sys.orig_argv[1:]]
        sys.stdout.flush()
        os.chdir(folder_at_start())
        os.execve(command[0], command, {**os.environ, HAS_RUN: "1"})
    yield


def folder_at_start() -> str:
    """A script may have left it. Python has put it in front of the script's name."""
    main = sys.modules["__main__"]
    if main.__spec__ is None:
        script = getattr(main, "__file__", "")
        for word in sys.orig_argv[1:]:
            if script == word:
                break
            if script.endswith(f"/{word}"):
                return script[: -len(word)]
    return "."


def pytest_configure(config: pytest.Config) -> None:
    for marker in MARKERS:
        config.addinivalue_line("markers", marker)
    if not config.option.softverbs:
        return
    if not has_run:
        raise pytest.UsageError("--softverbs must be on the command line or in addopts")
    from .faults import Faults
    from .isolation import Isolation
    from .verdicts import Verdicts

    run = Run()
    try:
        verdicts = Verdicts(run, run.spell(*config.option.softverbs_ignore))
    except Refused as error:
        raise pytest.UsageError(f"--softverbs-ignore: {error}") from None
    config.pluginmanager.register(verdicts, "softverbs-verdicts")
    config.pluginmanager.register(Isolation(verdicts.charges), "softverbs-isolation")
    config.pluginmanager.register(Faults(run), "softverbs-faults")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(config: pytest.Config, specs: Sequence[Any]) -> None:
    """Gives each worker a run, which is what a fault is for and what findings are told to."""
    if not config.option.softverbs:
        return
    for spec in specs:
        if not spec.popen:
            raise pytest.UsageError(f"--softverbs needs workers on this host, unlike {spec}")
        words = shlex.join(prefix(config.option.softverbs_backtrace))
        spec.python = f"{words} {spec.python or shlex.quote(sys.executable)}"
        spec.env[HAS_RUN] = "1"


@pytest.fixture
def softverbs_fault(pytestconfig: pytest.Config) -> Callable[[str], None]:
    """Gives a fault, such as "port-down", to the test's processes until the test ends."""
    if not pytestconfig.option.softverbs:
        pytest.skip("faults need --softverbs")
    faults = pytestconfig.pluginmanager.getplugin("softverbs-faults")
    assert faults is not None
    inject: Callable[[str], None] = faults.run.inject
    return inject


@pytest.fixture
def softverbs_seed(request: pytest.FixtureRequest) -> int | None:
    """The seed of a test that is marked with softverbs_chaos, or None if it has no chaos."""
    return getattr(request, "param", None)
