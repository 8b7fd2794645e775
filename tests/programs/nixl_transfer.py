"""nixl_transfer.py target|initiator: offers a buffer, or writes and reads the target's.

The two meet through a file in the current folder.
"""

import ctypes
import pickle
import random
import sys
import time
from pathlib import Path

from nixl_cu12 import nixl_agent  # type: ignore[import-not-found, import-untyped, unused-ignore]

SIZE = 1 << 20
OFFER = Path("nixl-offer")


def main(role: str) -> None:
    agent = nixl_agent(role)
    buffer = ctypes.create_string_buffer(2 * SIZE)
    ours = ctypes.addressof(buffer)
    agent.register_memory([(ours, 2 * SIZE, 0, "")], "DRAM")
    if role == "target":
        OFFER.write_bytes(pickle.dumps((agent.get_agent_metadata(), ours)))
        print("ready", flush=True)
        time.sleep(120)
        return

    metadata, theirs = pickle.loads(OFFER.read_bytes())
    target = agent.add_remote_agent(metadata)
    data = random.Random(1).randbytes(SIZE)
    ctypes.memmove(ours, data, SIZE)
    for operation, address in [("WRITE", ours), ("READ", ours + SIZE)]:
        local, remote = (agent.get_xfer_descs([(at, SIZE, 0)], "DRAM") for at in (address, theirs))
        transfer = agent.initialize_xfer(operation, local, remote, target)
        state = agent.transfer(transfer)
        while state == "PROC":
            state = agent.check_xfer_state(transfer)
        assert state == "DONE", f"the {operation} has failed"
        agent.release_xfer_handle(transfer)
    assert buffer.raw[SIZE:] == data
    print("verified")


main(*sys.argv[1:])
