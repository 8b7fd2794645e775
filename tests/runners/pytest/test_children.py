"""Tests that start programs. `crates/cli/tests/end_to_end/pytest.rs` has the right verdicts."""

import multiprocessing
import os
import subprocess
import sys
import time
import warnings

import pytest
import verbs


def succeeds(*words):
    return subprocess.run(words).returncode == 0


def test_child_leaks():
    assert succeeds("leaked-cq")


def test_child_is_clean():
    assert succeeds("read-order")


@pytest.mark.softverbs_expect("Destroy_Order")
def test_child_has_an_expected_error():
    assert succeeds("busy-pd")


@pytest.mark.softverbs_ignore("leak:cq", "cq-size")
def test_child_has_an_ignored_leak():
    assert succeeds("leaked-cq")


@pytest.mark.softverbs_ignore("leak")
def test_child_has_another_finding():
    assert succeeds("busy-pd")


@pytest.mark.softverbs_expect("cq-size")
def test_expected_finding_never_comes():
    assert succeeds("true")


@pytest.mark.softverbs_ignore("leek")
def test_misspelt_finding():
    assert succeeds("true")


def test_skips_after_a_leak():
    assert succeeds("leaked-cq")
    pytest.skip()


@pytest.mark.xfail(strict=True)
def test_known_leak():
    assert succeeds("leaked-cq")


def test_child_with_no_variables_of_the_plugin(monkeypatch):
    monkeypatch.delenv("SOFTVERBS_RUN")
    assert succeeds(sys.executable, "-c", "import os; assert 'SOFTVERBS_PYTEST' not in os.environ")


@pytest.fixture
def hung():
    with subprocess.Popen(["endless-rnr"], stderr=subprocess.PIPE) as child:
        # It says that it has waited for 3 s.
        child.stderr.readline()
        yield child
        child.kill()


@pytest.mark.softverbs_ignore("leak")
def test_hung_child(hung):
    assert hung.poll() == 0


FORGOTTEN = []


def start_holder():
    code = "import sys, verbs; verbs.open_device(); print(flush=True); sys.stdin.read()"
    child = subprocess.Popen(
        [sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    assert child.stdout.readline()
    return child


@pytest.mark.xdist_group("forgotten")
def test_leaves_a_child_running():
    FORGOTTEN.append(start_holder())


@pytest.mark.xdist_group("forgotten")
def test_sees_an_earlier_child_end():
    child = FORGOTTEN.pop()
    child.communicate()
    assert child.returncode == 0


AT_IMPORT = dict(os.environ)


def test_leaves_a_late_child():
    # The shell ends at once, so the program has neither a parent nor a device when the test ends.
    late = subprocess.run(["sh", "-c", "(sleep 0.2; leaked-cq) &"], env=AT_IMPORT)
    assert late.returncode == 0


def test_leaves_a_fork():
    def leak():
        verbs.open_device()
        time.sleep(0.2)

    child = multiprocessing.get_context("fork").Process(target=leak)
    with warnings.catch_warnings():
        # Python warns of a fork beside other threads.
        warnings.simplefilter("ignore", DeprecationWarning)
        child.start()
    assert child.pid


def test_expect_command_is_refused():
    ended = subprocess.run([verbs.COMMAND, "expect", "leak"], capture_output=True, text=True)
    assert ended.returncode == 1 and "softverbs_expect" in ended.stderr
