"""Every error is a tensorduct.Error, and also the built-in exception that fits."""

import concurrent.futures
import errno


class Error(Exception):
    """The base of tensorduct's errors. The message names the file and the cause."""

    __module__ = "tensorduct"

    def __init_subclass__(cls) -> None:
        # Tracebacks and pickles then give the public name.
        if cls.__module__ == __name__:
            cls.__module__ = "tensorduct"

    def __str__(self) -> str:
        # KeyError would quote the message, and OSError would put a number before it.
        return str(self.args[-1]) if self.args else ""


class ArgumentError(Error, ValueError):
    """A wrong call or setting, or destinations that do not match the checkpoint."""


class SliceError(Error, IndexError):
    """An index that does not fit the tensor."""


class MissingFileError(Error, FileNotFoundError):
    """A file or shard is missing."""


class ExistingFileError(Error, FileExistsError):
    """A file that was to be made is there already."""


class MissingTensorError(Error, KeyError):
    """The checkpoint has no tensor of that name."""


class AccessError(Error, PermissionError):
    """The file may not be read, or written."""


class FormatError(Error, ValueError):
    """The file is damaged or no checkpoint, or the folder is ambiguous."""


class LimitError(FormatError):
    """The file is beyond one of the stated limits."""


class StorageError(Error, OSError):
    """Storage failed, or a file changed while it was open."""


class OutOfMemoryError(Error, MemoryError):
    """Host or GPU memory ran out."""


class DeviceError(Error, RuntimeError):
    """There is no such GPU, or its driver failed."""


class UnsupportedError(Error, NotImplementedError):
    """A route, device, dtype or kind of tensor that cannot work here."""


class CancelledError(Error, concurrent.futures.CancelledError):
    """The transfer was cancelled."""


class TensorChangedError(Error, RuntimeError):
    """An optimizer's tensor changed before a save had copied it, so nothing was saved."""


# By duct_status.
_CLASSES: dict[int, type[Error]] = {
    1: ArgumentError,
    2: MissingFileError,
    3: MissingTensorError,
    4: AccessError,
    5: FormatError,
    6: LimitError,
    7: StorageError,
    8: OutOfMemoryError,
    9: DeviceError,
    10: UnsupportedError,
    11: CancelledError,
    12: TensorChangedError,
}


def from_status(status: int, number: int, message: bytes) -> Error:
    """Called by the extension with the fields of a duct_error."""
    kind = ExistingFileError if number == errno.EEXIST else _CLASSES.get(status, Error)
    text = message.decode(errors="backslashreplace")
    number = number or (errno.ENOENT if kind is MissingFileError else errno.EIO)
    return kind(number, text) if issubclass(kind, OSError) else kind(text)


def to_status(error: Error) -> tuple[int, int, bytes]:
    """The fields of a duct_error, for a callback that has failed."""
    status = next((number for number, kind in _CLASSES.items() if type(error) is kind), 5)
    return status, getattr(error, "errno", None) or 0, str(error).encode(errors="replace")


def named(name: str, message: str) -> Error:
    """Another rank's error, by the name of its class."""
    kind: type[Error] = globals()[name]
    return kind(message)
