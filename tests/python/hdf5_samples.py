"""HDF5 files, and a web server for them."""

import contextlib
import re
import urllib.parse
import zlib

import h5py
import numpy
from stand_in_servers import Answer, serving

import tensorduct

FIELD = numpy.arange(6 * 50 * 70, dtype="float32").reshape(6, 50, 70)


def write_fields(path, values=FIELD, padding=0):
    """The same values in each layout. `padding` moves them within the file."""
    with h5py.File(path, "w") as file:
        file["padding"] = numpy.zeros(padding, "uint8")
        file["plain"] = values
        file.create_dataset("packed", data=values, chunks=(2, 16, 32), compression=1, shuffle=True)
        file.create_dataset("raw", data=values, chunks=(1, 25, 70))
        file.create_dataset("sparse", values.shape, values.dtype, chunks=(1, 50, 70), fillvalue=3)
    return path


def opened(path, **options):
    return tensorduct.open(path, framework="numpy", **options)


def assert_same(found, expected):
    found = found.cpu().numpy() if hasattr(found, "cpu") else found
    expected = numpy.asarray(expected)
    expected = expected.astype(expected.dtype.newbyteorder("="))
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert found.tobytes() == expected.tobytes()


@contextlib.contextmanager
def serving_folder(folder, admits=lambda request: True):
    def answer(request):
        path = folder / urllib.parse.unquote(request.path.partition("?")[0]).lstrip("/")
        if not admits(request) or not path.is_file():
            return Answer(404 if admits(request) else 403)
        data = path.read_bytes()
        headers = {"etag": f'"{zlib.crc32(data)}"'}
        if not (asked := re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("range", ""))):
            return Answer(200, data, headers)
        start, stop = int(asked[1]), min(int(asked[2]) + 1, len(data))
        if start >= stop:
            return Answer(416, b"", headers | {"content-range": f"bytes */{len(data)}"})
        headers["content-range"] = f"bytes {start}-{stop - 1}/{len(data)}"
        return Answer(206, data[start:stop], headers)

    with serving(answer) as server:
        yield server
