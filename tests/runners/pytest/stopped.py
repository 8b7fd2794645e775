"""Sessions that are ended by a signal."""

import os
import signal
import time
from pathlib import Path

import pytest
from verbs import open_device


def test_interrupted():
    assert open_device()
    signal.raise_signal(signal.SIGINT)


@pytest.mark.softverbs_run("--link udp")
def test_terminated():
    def note(*_):
        Path("terminated").touch()
        os._exit(0)

    signal.signal(signal.SIGTERM, note)
    Path("started").touch()
    time.sleep(20)
    pytest.fail("no signal came")
