"""Sends NETLINK_RDMA what iproute2 never would, and checks that other sockets are left alone."""

import errno
import socket
import struct

NETLINK_RDMA = 20
GET, ERROR = 5 << 10 | 1, 2
DEV_INDEX = 1


def request(payload: bytes, kind: int = GET, extra_length: int = 0) -> bytes:
    return struct.pack("IHHII", 16 + len(payload) + extra_length, kind, 1, 77, 0) + payload


def attribute(value: bytes, length: int = 0) -> bytes:
    return struct.pack("HH", length or 4 + len(value), DEV_INDEX) + value


def is_refused(sender: socket.socket, message: bytes) -> bool:
    try:
        sender.send(message)
    except ConnectionRefusedError:
        return True
    return False


rdma = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_RDMA)
rdma.settimeout(60)
good = request(attribute(struct.pack("I", 0)))
for sent in (
    rdma.send(good),
    rdma.sendto(good, (0, 0)),
    rdma.sendmsg([good[:5], b"", good[5:]]),
    rdma.dup().send(good),
):
    assert sent == len(good)
    reply = rdma.recv(4096)
    assert struct.unpack_from("IHHII", reply) == (len(reply), GET, 0, 77, rdma.getsockname()[0])
    assert b"sv_eth0\0" in reply

for message, code, reason in (
    (request(b""), errno.EINVAL, b"lacks DevIndex"),
    (request(attribute(b"\0\0\0\0", length=200)), errno.EINVAL, b"wrong length"),
    (request(attribute(b"\0\0\0\0", length=2)), errno.EINVAL, b"wrong length"),
    (request(attribute(bytes(8))), errno.EINVAL, b"does not have 4 bytes"),
    (request(attribute(struct.pack("I", 9))), errno.EINVAL, b"no device has index 9"),
    (request(b"", kind=5 << 10 | 999), errno.EOPNOTSUPP, b"supported"),
):
    rdma.send(message)
    reply = rdma.recv(4096)
    assert struct.unpack_from("IHHIIi", reply)[1::4] == (ERROR, -code), reason
    assert reason in reply, reply

for message in (good[:15], request(b"", extra_length=4), request(b"", kind=2 << 10)):
    assert is_refused(rdma, message)

udp = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
udp.connect(("127.0.0.1", 9))
assert any(is_refused(udp, good) for _ in range(1000))
print("all as expected")
