from collections.abc import Callable
from typing import TypeAlias, final

version: str

@final
class CheckpointHandle: ...

@final
class JobHandle: ...

@final
class FileHandle: ...

@final
class QueueHandle: ...

@final
class StreamHandle: ...

@final
class TableHandle: ...

def check_route(route: str | None, cache: str | None, /) -> None: ...

# Staging, block, threads, depth, route, cache, io_uring, log, gds, its threshold, local ranks,
# chunk cache, checksums, decode_on, GPU scratch, uploads.
EngineOptions: TypeAlias = tuple[
    int,
    int,
    int,
    int,
    str | None,
    str | None,
    int,
    int,
    str | None,
    int,
    int,
    int,
    int,
    int,
    int,
    int,
]

def configure(options: EngineOptions, /) -> None: ...
def settings() -> tuple[
    int, int, int, int, str, str, int, int, str, int, int, int, int, int, int, int
]: ...
def trim() -> None: ...

# The storage options as JSON, and a function that gives them anew as bytes, or why it cannot.
def open(
    paths: tuple[bytes, ...],
    part: str | None,
    options: str | None,
    renew: Callable[[], bytes | str] | None,
    /,
) -> CheckpointHandle: ...

# For the exit: no such function is called after this.
def stop_renewing() -> None: ...

# Path, offset, bytes and name, as in duct_part.
def open_parts(
    parts: tuple[tuple[bytes, int, int, str | None], ...],
    storage_options: str | None,
    renew: Callable[[], bytes | str] | None,
    /,
) -> CheckpointHandle: ...
def check_complete(checkpoint: CheckpointHandle, /) -> None: ...
def documents(checkpoint: CheckpointHandle, /) -> dict[str, bytes]: ...
def read_key(
    checkpoint: CheckpointHandle, key: str, offset: int, address: int, nbytes: int, /
) -> int: ...
def table_create(
    path: bytes,
    part: str | None,
    storage_options: str | None,
    renew: Callable[[], bytes | str] | None,
    /,
) -> tuple[TableHandle, str, int]:
    """Also gives the path without secrets, and the file's size."""

def table_read(table: TableHandle, offset: int, nbytes: int, /) -> bytes: ...
def table_add_files(
    table: TableHandle,
    paths: tuple[bytes, ...],
    storage_options: str | None,
    renew: Callable[[], bytes | str] | None,
    /,
) -> None: ...
def table_add_node(
    table: TableHandle,
    name: str,
    metadata: str | None,
    attributes: str | None,
    attribute_types: str | None,
    problem: str | None,
    is_contiguous: bool,
    /,
) -> None: ...
def table_set_chunks(table: TableHandle, node: int, chunks: bytes, data: bytes, /) -> None: ...
def open_table(
    table: TableHandle, format: str, on_chunks: Callable[[int], tuple[int, int, bytes] | None], /
) -> CheckpointHandle: ...
def attribute_types(checkpoint: CheckpointHandle, name: str, /) -> str | None: ...
def check_in_place(checkpoint: CheckpointHandle, /) -> None: ...

# Path without secrets, format, metadata as JSON.
def pinned_path(checkpoint: CheckpointHandle, index: int, /) -> str: ...
def summary(checkpoint: CheckpointHandle, /) -> tuple[str, str, str | None]: ...
def module_versions(checkpoint: CheckpointHandle, /) -> str | None: ...
def checksum_count(checkpoint: CheckpointHandle, /) -> int: ...

# Name, attributes and problem, as in duct_node.
def nodes(checkpoint: CheckpointHandle, /) -> list[tuple[str, str | None, bytes | None]]: ...

# Name, dtype, shape and bytes, by name, in storage order.
def entries(
    checkpoint: CheckpointHandle, /
) -> dict[str, tuple[str, str, tuple[int, ...], int]]: ...

# Stored dtype, stored shape, file, offset, whether plain, device, chunk shape, dimension names,
# fill value, attributes.
def storage(
    checkpoint: CheckpointHandle, name: str, /
) -> tuple[
    str,
    tuple[int, ...],
    str,
    int,
    bool,
    str | None,
    tuple[int, ...] | None,
    tuple[str | None, ...] | None,
    bytes | None,
    str | None,
]: ...
def no_cast_reason(checkpoint: CheckpointHandle, name: str, /) -> str | None: ...
def verify_share(
    checkpoint: CheckpointHandle,
    names: tuple[str, ...],
    rank: int,
    ranks: int,
    route: str | None,
    cache: str | None,
    /,
) -> JobHandle: ...
def job_begin(
    checkpoint: CheckpointHandle,
    route: str | None,
    cache: str | None,
    gds: str | None,
    as_opened: bool,
    /,
) -> JobHandle: ...
def pack_index(
    shape: tuple[int, ...], index: object, integer: type
) -> tuple[tuple[int, ...], bytes] | None: ...

# The rows are _engine.job.Request.
def job_add(job: JobHandle, requests: tuple[tuple[object, ...], ...], /) -> None: ...

# Whether resolved, bytes done, bytes in all. This and the calls below end the adding.
def job_poll(job: JobHandle, seconds: float, /) -> tuple[bool, int, int]: ...

# Cancels, waits until nothing is in flight, and lets the owners go.
def job_stop(job: JobHandle, /) -> None: ...

# Raises the failure of a resolved job.
def job_check(job: JobHandle, /) -> None: ...

ReportFields: TypeAlias = tuple[
    int,
    float,
    int,
    list[tuple[str, int, str, str, str, str]],
    int,
    int,
    list[tuple[str, int, str, str]],
    int,
    int,
]

def job_report(job: JobHandle, /) -> ReportFields | None: ...

# The requests have no addresses or owners. `allocate` takes the number of one, and gives both.
def stream_create(
    checkpoint: CheckpointHandle,
    requests: tuple[tuple[object, ...], ...],
    allocate: Callable[[int], tuple[object, int]],
    budget: int,
    route: str | None,
    cache: str | None,
    gds: str | None,
    /,
) -> StreamHandle: ...
def stream_next(stream: StreamHandle, /) -> object: ...

# None unless more has arrived since the last call.
def stream_new_report(stream: StreamHandle, /) -> ReportFields | None: ...
def stream_close(stream: StreamHandle, /) -> None: ...

# Once the job has resolved, `token` is among the notices, and the eventfd `wakeup_fd` is signalled.
def job_notify(job: JobHandle, token: int, wakeup_fd: int, /) -> None: ...

# The newest first.
def take_notices() -> list[int]: ...

# With no flags it opens `descriptor`, and `path` is only its name.
def file_open(path: bytes, flags: int, descriptor: int, /) -> FileHandle: ...
def is_on_fuse(path: bytes, /) -> bool: ...
def file_size(file: FileHandle, /) -> int: ...
def file_truncate(file: FileHandle, nbytes: int, /) -> None: ...
def file_flush(file: FileHandle, /) -> None: ...
def file_sync(file: FileHandle, /) -> None: ...

# A range is an offset and a Span. Also returns the bytes that each will move.
def file_transfer(
    file: FileHandle,
    is_write: bool,
    ranges: tuple[tuple[int, tuple[int, int, int, int, object]], ...],
    route: str | None,
    cache: str | None,
    durable: bool,
    /,
) -> tuple[JobHandle, tuple[int, ...]]: ...
def queue_create(options: EngineOptions, /) -> QueueHandle: ...
def queue_trim(queue: QueueHandle, /) -> None: ...

# Unless `descriptor` is negative, it writes to that and ignores the path.
def queue_submit(
    queue: QueueHandle,
    is_write: bool,
    path: bytes,
    descriptor: int,
    offset_and_span: tuple[int, tuple[int, int, int, int, object]],
    /,
) -> JobHandle: ...

# The rows and the options are those of _saving.sources. Also returns the parts' ends.
def save_begin(
    path: bytes, rows: tuple[object, ...], options: tuple[object, ...], as_parts: bool, /
) -> tuple[JobHandle, tuple[int, ...], JobHandle | None]: ...

# Also returns the owner of the copies' memory, and their addresses as packed pointers.
def snapshot_begin(rows: tuple[object, ...], /) -> tuple[JobHandle, object, bytes]: ...
def snapshot_check(snapshot: object, /) -> None: ...
def snapshot_prepare(gpu: int, nbytes: int, largest_bytes: int, /) -> JobHandle: ...
def convert_begin(
    checkpoint: CheckpointHandle, path: bytes, options: tuple[object, ...], dtype: str | None, /
) -> JobHandle: ...
def job_warning(job: JobHandle, /) -> bytes | None: ...
def extras(checkpoint: CheckpointHandle, /) -> str | None: ...
def format_of_path(path: bytes, /) -> str | None: ...
def parse_size(text: str, is_of_shard: bool, /) -> int: ...
def dtype_sizes() -> dict[str, int]: ...

# The owner, and the address.
def pinned_allocate(nbytes: int, /) -> tuple[object, int]: ...
def set_registered(address: int, nbytes: int, is_registered: bool, /) -> None: ...

# mlock or munlock. A refusal is ignored: past the limit, O_DIRECT works anyway.
def set_locked(address: int, nbytes: int, is_locked: bool, /) -> None: ...

# Address, (type code, bits, lanes), shape, strides, whether writable.
def dlpack_view(
    capsule: object, /
) -> tuple[int, tuple[int, int, int], tuple[int, ...], tuple[int, ...] | None, bool]: ...
def is_read_only(address: int, /) -> bool: ...
def advise_huge_pages(address: int, nbytes: int, /) -> None: ...

class BucketHandle: ...

def bucket_open(
    url: bytes, storage_options: str | None, renew: Callable[[], bytes | str] | None, /
) -> BucketHandle: ...
def bucket_list(
    bucket: BucketHandle, folder: bytes, uploads: bool, /
) -> list[tuple[bytes, bytes | None, float]]: ...
def bucket_version(bucket: BucketHandle, name: bytes, /) -> bytes: ...
def bucket_read(
    bucket: BucketHandle, name: bytes, offset: int, nbytes: int, /
) -> tuple[bytes, int]:
    """The object's size too. The bytes past its end are not set."""

def bucket_write(
    bucket: BucketHandle, name: bytes, data: bytes, version: bytes | None, /
) -> None: ...
def bucket_copy(bucket: BucketHandle, source: bytes, target: bytes, /) -> None: ...
def bucket_remove(
    bucket: BucketHandle, objects: tuple[tuple[bytes, bytes | None], ...], /
) -> None: ...

class StoreHandle: ...

def store_open(
    path: bytes,
    may_create: bool,
    is_durable: bool,
    storage_options: str | None,
    renew: Callable[[], bytes | str] | None,
    /,
) -> StoreHandle: ...
def store_checkpoint(store: StoreHandle, /) -> CheckpointHandle: ...
def store_create_array(
    store: StoreHandle,
    name: str,
    dtype: str,
    shape: bytes,
    chunk_shape: bytes | None,
    shard_shape: bytes | None,
    dimension_names: tuple[str | None, ...],
    fill_value: bytes | None,
    attributes: str | None,
    compress: bool,
    overwrite: bool,
    /,
) -> None: ...
def store_create_group(store: StoreHandle, name: str, /) -> None: ...
def store_remove_array(store: StoreHandle, name: str, /) -> None: ...
def store_replace_key(
    store: StoreHandle, name: str, key: str, old: bytes, data: bytes, /
) -> None: ...
def store_shape(store: StoreHandle, name: str, /) -> tuple[int, ...]: ...
def store_resize(store: StoreHandle, name: str, shape: bytes, /) -> None: ...
def store_set_attributes(
    store: StoreHandle, name: str, attributes: str | None, removed: tuple[str, ...], /
) -> None: ...
def store_write(
    store: StoreHandle,
    name: str,
    slices: bytes,
    strides: bytes,
    dtype: str,
    source: tuple[int, int, int, int, object],
    encode: int,
    snapshot: int,
    /,
) -> JobHandle: ...
