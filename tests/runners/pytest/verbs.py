"""The command, and a few verbs through ctypes, which frees nothing by itself."""

import ctypes
import sys
from pathlib import Path

COMMAND = Path(sys.executable).with_name("softverbs")
library = ctypes.CDLL("libibverbs.so.1", use_errno=True)


def call(name, *pointers):
    function = getattr(library, name)
    function.restype = ctypes.c_void_p
    return function(*map(ctypes.c_void_p, pointers))


def open_device():
    devices = call("ibv_get_device_list", None)
    context = call("ibv_open_device", ctypes.c_void_p.from_address(devices).value)
    call("ibv_free_device_list", devices)
    assert context
    return context
