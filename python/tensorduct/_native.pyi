from typing import final

version: str

@final
class CheckpointHandle: ...

@final
class JobHandle: ...

def configure(
    staging_bytes: int,
    block_bytes: int,
    threads: int,
    queue_depth: int,
    route: str | None,
    cache: str | None,
    io_uring: int,
    log: int,
    /,
) -> None: ...
def settings() -> tuple[int, int, int, int, str, str, int, int]: ...
def trim() -> None: ...
def open(path: bytes, /) -> CheckpointHandle: ...

# Format, metadata as JSON.
def summary(checkpoint: CheckpointHandle, /) -> tuple[str, str | None]: ...

# Name, dtype, shape and bytes, by name, in storage order.
def entries(
    checkpoint: CheckpointHandle, /
) -> dict[str, tuple[str, str, tuple[int, ...], int]]: ...

# Stored dtype, stored shape, file, offset.
def storage(
    checkpoint: CheckpointHandle, name: str, /
) -> tuple[str, tuple[int, ...], str, int]: ...
def job_begin(
    checkpoint: CheckpointHandle, route: str | None, cache: str | None, /
) -> JobHandle: ...

# Name, address, bytes, whether on a GPU, stream, packed duct_slices, owner.
def job_add(
    job: JobHandle, requests: tuple[tuple[str, int, int, bool, int, bytes, object], ...], /
) -> None: ...

# Whether resolved, bytes done, bytes in all. This and the calls below end the adding.
def job_poll(job: JobHandle, seconds: float, /) -> tuple[bool, int, int]: ...

# Cancels, waits until nothing is in flight, and lets the owners go.
def job_stop(job: JobHandle, /) -> None: ...

# Raises the failure of a resolved job.
def job_check(job: JobHandle, /) -> None: ...
def job_report(
    job: JobHandle, /
) -> tuple[int, float, int, list[tuple[str, int, str, str, str, str]]] | None: ...

# Address, (type code, bits, lanes), shape, strides, whether writable.
def dlpack_view(
    capsule: object, /
) -> tuple[int, tuple[int, int, int], tuple[int, ...], tuple[int, ...] | None, bool]: ...
def advise_huge_pages(address: int, nbytes: int, /) -> None: ...
