"""Both workers run this test. One has a fault while the other looks at its port."""

import time
from pathlib import Path

from test_faults import ACTIVE, DOWN, port_state


def wait_for(name):
    while not Path(name).exists():
        time.sleep(0.01)


def test_fault_touches_no_other_worker(worker_id, softverbs_fault):
    if worker_id == "gw0":
        softverbs_fault("port-down")
        Path("injected").touch()
        wait_for("looked")
        assert port_state() == DOWN
    else:
        wait_for("injected")
        state = port_state()
        Path("looked").touch()
        assert state == ACTIVE
