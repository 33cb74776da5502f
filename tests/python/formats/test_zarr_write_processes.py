"""Writes to Zarr arrays by several processes, and by those that fail, are killed or exit."""

import json
import os

import numpy
import pytest
import zarr
from samples import faults_environment, run_python

import tensorduct

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")

# Forks spare each trial the start of Python. They inherit the count of calls, which is still 0.
TRIALS = """
import json, os, sys, numpy, tensorduct
folder, fault, change = sys.argv[1:]
outcomes = []
for nth in json.loads(os.environ["TRIALS"]):
    if not (child := os.fork()):
        os.environ.update(TENSORDUCT_TEST_FAULT_AT=str(nth), TENSORDUCT_TEST_FAULT=fault)
        try:
            exec(change, {"store": tensorduct.open(f"{folder}/{nth}", mode="r+")})
        except tensorduct.Error as error:
            os._exit(1 if f"{folder}/{nth}" in str(error) else 2)
        os._exit(0)
    outcomes.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
print(json.dumps(outcomes))
"""


def outcomes_of(change, folder, fault, calls):
    done = run_python(TRIALS, folder, str(fault), change, TRIALS=str(calls), **faults_environment())
    return json.loads(done.stdout)


@pytest.mark.parametrize(("fault", "outcome", "trials"), [(0, -9, 28), (28, 1, 36)])
def test_each_chunk_is_old_or_new_after_a_kill_or_an_error(tmp_path, fault, outcome, trials):
    calls = [*range(1, trials, 1 if os.environ.get("TENSORDUCT_TEST_EVERY_CALL") else 2), 99]
    for nth in calls:
        with tensorduct.open(tmp_path / str(nth), mode="a", durable=False) as store:
            store.create("a", chunks=2, data=[1] * 8)
    change = 'store["a"][1:] = [2, 2, 2, 0, 0, 2, 2]'
    outcomes, states = outcomes_of(change, tmp_path, fault, calls), set()
    assert (set(outcomes), outcomes[-1]) == ({0, outcome}, 0)
    new = numpy.array([[1, 2], [2, 2], [0, 0], [2, 2]])
    for nth, found in zip(calls, outcomes, strict=True):
        path = tmp_path / str(nth)
        with tensorduct.open(path, mode="r+", durable=False, framework="numpy") as store:
            chunks = store["a"][...].reshape(4, 2)
            is_new = (chunks == new).all(axis=1)
            assert (is_new | (chunks == 1).all(axis=1)).all()
            assert found or is_new.all()
            states.add(is_new.sum())
            store["a"][0] = 3
        assert not list(path.rglob(".tensorduct*"))
    assert len(states) > 2


@pytest.mark.parametrize("version", [2, 3])
def test_after_a_kill_a_removed_array_is_whole_or_gone_for_every_reader(tmp_path, version):
    calls = [*range(1, 24), 99]
    for nth in calls:
        root = zarr.create_group(tmp_path / str(nth), zarr_format=version)
        root.create_array("a", data=numpy.ones(4, "i1"), chunks=(2,), attributes={"units": "K"})
        zarr.consolidate_metadata(root.store)
    outcomes = outcomes_of('del store["a"]', tmp_path, 0, calls)
    assert (set(outcomes), outcomes[-1]) == ({0, -9}, 0)
    for nth in calls:
        path = tmp_path / str(nth)
        for _ in range(2):  # as it was left, and as it is mended
            for is_consolidated in False, True:
                arrays = zarr.open_group(path, mode="r", use_consolidated=is_consolidated).arrays()
                assert [each[...].tolist() for _, each in arrays] in ([], [[1] * 4])
            tensorduct.open(path, mode="r+", durable=False).close()


def test_files_are_synced_before_they_are_named_and_their_folders_after(tmp_path):
    zarr.create_array(tmp_path, shape=(2, 3), dtype="i1", chunks=(1, 1))
    code = "import sys, tensorduct; tensorduct.open(sys.argv[1], mode='r+')[''][...] = 1"
    lines = run_python(code, tmp_path, **faults_environment()).stderr.splitlines()
    calls = [line.split()[1:] for line in lines if line.split()[1] in ("write", "sync", "rename")]
    kinds = [kind for kind, _ in calls]
    assert kinds[:13] == ["write"] * 6 + ["sync"] * 6 + ["rename"]
    assert sorted(calls[-4:]) == sorted(["sync", name] for name in ("0", "1", "c", tmp_path.name))


TOGETHER = """
import multiprocessing, sys, tensorduct
store = tensorduct.open(sys.argv[1], mode="r+", durable=False)
shared = store["shared"]
shared.write_async((0, 0), 1)

def work(rank):
    own = tensorduct.open(sys.argv[1] + "/later", mode="a", durable=False)
    for column in range(12):
        shared[rank, column] = column + 1
        if column % 4 == 0:
            store.create(f"g/{rank}-{column}", data=[rank])
    own.create(str(rank), 50_000, "int32").write_async(..., rank)

children = [multiprocessing.get_context("fork").Process(target=work, args=[n]) for n in range(3)]
for child in children:
    child.start()
for child in children:
    child.join()
    assert child.exitcode == 0
for step in range(20):
    shared.write_async(3, step)
"""


def test_processes_lose_nothing_of_one_shard_or_of_the_metadata_even_at_exit(tmp_path):
    with tensorduct.open(tmp_path, mode="a") as store:
        store.create("shared", (4, 12), "int32", chunks=(2, 4), shards=(4, 12))
    run_python(TOGETHER, tmp_path)
    root = zarr.open_consolidated(tmp_path)
    assert root["shared"][...].tolist() == [*[list(range(1, 13))] * 3, [19] * 12]
    assert sorted(root["g"]) == [f"{rank}-{column}" for rank in range(3) for column in (0, 4, 8)]
    assert [root[f"later/{rank}"][-1] for rank in range(3)] == [0, 1, 2]


WORKERS = """
import concurrent.futures, multiprocessing, sys, tensorduct
array = tensorduct.open(sys.argv[1], mode="r+", durable=False)["a"]

def work(row):
    array.write_async(row, row + 1, snapshot=False)

context = multiprocessing.get_context("fork")
pool = context.Pool(2, maxtasksperchild=1)
pool.map(work, range(3))
pool.close()
pool.join()
with concurrent.futures.ProcessPoolExecutor(2, context) as executor:
    executor.map(work, range(3, 6))
"""


def test_workers_of_pools_finish_their_writes_before_they_end(tmp_path):
    with tensorduct.open(tmp_path, mode="a", durable=False) as store:
        store.create("a", (6, 500_000), "int32", chunks=(1, 25_000))
    run_python(WORKERS, tmp_path)
    found = tensorduct.open(tmp_path, framework="numpy")["a"][...]
    assert (found == numpy.arange(1, 7)[:, None]).all()


def test_opening_for_writing_mends_consolidated_metadata(tmp_path):
    with tensorduct.open(tmp_path, mode="a") as store:
        store.create("a", data=[1, 2])
        behind = (tmp_path / "zarr.json").read_bytes()
        store["a"].resize(3)
        store.create("g/b", data=[4])
    (tmp_path / "zarr.json").write_bytes(behind)
    tensorduct.open(tmp_path, mode="r+").close()
    root = zarr.open_consolidated(tmp_path)
    assert (root["a"][...].tolist(), root["g/b"][...].tolist()) == ([1, 2, 0], [4])
