"""GPU arrays straight from the CUDA driver, real or double, for tests in a child process."""

import ctypes
import threading

driver = ctypes.CDLL("libcuda.so.1")
HostFunction = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def call(name, *arguments):
    wide = [ctypes.c_uint64(each) if isinstance(each, int) else each for each in arguments]
    assert getattr(driver, name)(*wide) == 0, name


def created(name, *arguments):
    handle = ctypes.c_uint64()
    call(name, ctypes.byref(handle), *arguments)
    return handle.value


call("cuInit", 0)
call("cuCtxPushCurrent_v2", created("cuDevicePrimaryCtxRetain", 0))


class Array:
    def __init__(self, nbytes, stream=None):
        self.nbytes = nbytes
        self.address = created("cuMemAlloc_v2", nbytes)
        self.__cuda_array_interface__ = {
            "version": 3,
            "data": (self.address, False),
            "shape": (nbytes,),
            "typestr": "|u1",
            "stream": stream,
        }

    def read(self):
        host = ctypes.create_string_buffer(self.nbytes)
        call("cuMemcpy", host, self.address, self.nbytes)
        return host.raw


class HeldStream:
    """Runs nothing until `release`."""

    def __init__(self):
        self.ptr = created("cuStreamCreate", 1)
        self._go = threading.Event()
        self._waiter = HostFunction(lambda _: self._go.wait(60))
        call("cuLaunchHostFunc", self.ptr, self._waiter, 0)

    def release(self):
        self._go.set()
        call("cuStreamSynchronize", self.ptr)
