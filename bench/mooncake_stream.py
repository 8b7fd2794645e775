"""mooncake_stream.py PROTOCOL: prints the bytes a second of 1 MiB writes to a second process."""

import subprocess
import sys
import time

from mooncake.engine import TransferEngine  # type: ignore[import-not-found, import-untyped, unused-ignore]

SIZE = 1 << 20
# As in Mooncake's benchmark. Its three threads spin, so on two cores a batch awaits time slices.
BATCH = 128
SECONDS = 2


def main(protocol: str, role: str = "initiator") -> None:
    engine = TransferEngine()
    if engine.initialize("127.0.0.1", "P2PHANDSHAKE", protocol, "") != 0:
        sys.exit("Mooncake has not started")
    ours = engine.allocate_managed_buffer(SIZE)
    engine.write_bytes_to_buffer(ours, b"\1" * SIZE, SIZE)
    if role == "target":
        print(f"127.0.0.1:{engine.get_rpc_port()} {ours}", flush=True)
        sys.stdin.read()
        return
    line = [sys.executable, __file__, protocol, "target"]
    with subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as target:
        assert target.stdout
        peer, theirs = target.stdout.readline().split()

        def write() -> None:
            places = [ours] * BATCH, [int(theirs)] * BATCH, [SIZE] * BATCH
            if engine.batch_transfer_sync_write(peer, *places) != 0:
                sys.exit("a transfer has failed")

        # The first one connects.
        write()
        count, start = 0, time.monotonic()
        while time.monotonic() < start + SECONDS:
            write()
            count += BATCH
        print(f"rate={count * SIZE / (time.monotonic() - start)}", flush=True)


main(*sys.argv[1:])
