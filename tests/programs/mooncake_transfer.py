"""mooncake_transfer.py ADDRESS [PEER BUFFER [FAULT]]: offers a buffer, or uses a peer's.

With a fault, it gives that to its run after some transfers, and then makes more.
"""

import random
import subprocess
import sys
import time

from mooncake.engine import TransferEngine  # type: ignore[import-not-found, import-untyped, unused-ignore]

SIZE = 1 << 20
ROUNDS_AROUND_FAULT = 10


def main(address: str, peer: str = "", theirs: str = "", fault: str = "") -> None:
    engine = TransferEngine()
    assert engine.initialize(address, "P2PHANDSHAKE", "rdma", "") == 0
    ours = engine.allocate_managed_buffer(2 * SIZE)
    if not peer:
        print(f"at {address}:{engine.get_rpc_port()} {ours}", flush=True)
        time.sleep(120)
        return
    for seed in range(2 * ROUNDS_AROUND_FAULT if fault else 1):
        if seed == ROUNDS_AROUND_FAULT:
            subprocess.run(["softverbs", "fault", fault], check=True)
        data = random.Random(seed).randbytes(SIZE)
        assert engine.write_bytes_to_buffer(ours, data, SIZE) == 0
        assert engine.transfer_sync_write(peer, ours, int(theirs), SIZE) == 0
        assert engine.transfer_sync_read(peer, ours + SIZE, int(theirs), SIZE) == 0
        assert engine.read_bytes_from_buffer(ours + SIZE, SIZE) == data
    print("verified")


main(*sys.argv[1:])
