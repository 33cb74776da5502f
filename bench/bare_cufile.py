"""A plain loop of cuFileRead, with nothing of tensorduct's in it."""

import ctypes
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class _Outcome(ctypes.Structure):
    _fields_ = (("code", ctypes.c_uint), ("cuda_code", ctypes.c_uint))


class _Descriptor(ctypes.Structure):
    _fields_ = (("type", ctypes.c_uint), ("fd", ctypes.c_long), ("operations", ctypes.c_void_p))


@contextmanager
def reader(library: str, path: str, direct: bool) -> Iterator[Callable[[int, int, int], None]]:
    """Gives a function of a GPU address, its bytes, and the bytes in one request."""
    os.environ.setdefault("CUFILE_LOGFILE_PATH", os.devnull)
    cufile = ctypes.CDLL(library)
    cufile.cuFileRead.restype = ctypes.c_ssize_t
    cufile.cuFileRead.argtypes = [ctypes.c_void_p] * 2 + [ctypes.c_long] * 3
    handle = ctypes.c_void_p()

    def call(name: str, *arguments: object) -> None:
        function = getattr(cufile, name)
        function.restype = _Outcome
        if code := function(*arguments).code:
            raise RuntimeError(f"{name} answers {code}")

    def read(address: int, nbytes: int, request_bytes: int) -> None:
        offset = 0
        while offset < nbytes:
            count = cufile.cuFileRead(
                handle, address, min(request_bytes, nbytes - offset), offset, offset
            )
            if count <= 0:
                raise RuntimeError(f"cuFileRead answers {count}")
            offset += count

    call("cuFileDriverOpen")
    descriptor = os.open(path, os.O_RDONLY | (os.O_DIRECT if direct else 0))
    call("cuFileHandleRegister", ctypes.byref(handle), ctypes.byref(_Descriptor(1, descriptor)))
    yield read
    cufile.cuFileHandleDeregister(handle)
    os.close(descriptor)
    call("cuFileDriverClose_v2")
