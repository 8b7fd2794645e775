"""mooncake_transfer.py ADDRESS [PEER BUFFER]: offers a buffer, or writes and reads a peer's."""

import random
import sys
import time

from mooncake.engine import TransferEngine  # type: ignore[import-not-found, import-untyped, unused-ignore]

SIZE = 1 << 20


def main(address: str, peer: str = "", theirs: str = "") -> None:
    engine = TransferEngine()
    assert engine.initialize(address, "P2PHANDSHAKE", "rdma", "") == 0
    ours = engine.allocate_managed_buffer(2 * SIZE)
    if not peer:
        print(f"at {address}:{engine.get_rpc_port()} {ours}", flush=True)
        time.sleep(120)
        return
    data = random.Random(1).randbytes(SIZE)
    assert engine.write_bytes_to_buffer(ours, data, SIZE) == 0
    assert engine.transfer_sync_write(peer, ours, int(theirs), SIZE) == 0
    assert engine.transfer_sync_read(peer, ours + SIZE, int(theirs), SIZE) == 0
    assert engine.read_bytes_from_buffer(ours + SIZE, SIZE) == data
    print("verified")


main(*sys.argv[1:])
