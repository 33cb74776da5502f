"""The public interface breaks only with an upgrade step, and the check sees each kind of break."""

import c_facts
import frozen
import pytest
import python_facts
from samples import BUILD

import tensorduct


def test_the_interface_is_the_frozen_one():
    facts = frozen.current(BUILD)
    assert frozen.breaks(frozen.recorded(), facts, frozen.CHANGELOG.read_text()) == []
    assert facts == frozen.recorded(), "`make freeze` records the change"


NEXT_RELEASE = "# Changelog\n\n## Unreleased\n\n"
TABLE = "### Interface\n\n| change | what you gain | upgrade step |\n|---|---|---|\n"
ROW = "| `Python f` takes `path` by keyword | speed | write `path=` |\n"


@pytest.mark.parametrize(
    ("changelog", "is_accepted"),
    [
        (NEXT_RELEASE + TABLE + ROW, True),
        (NEXT_RELEASE + TABLE + ROW + "\n### Loading\n\n## 0.2.0\n", True),
        (NEXT_RELEASE + TABLE, False),
        (NEXT_RELEASE + TABLE + ROW.replace("speed", ""), False),
        (NEXT_RELEASE + TABLE + ROW.replace("write `path=`", ""), False),
        (NEXT_RELEASE + TABLE + ROW.replace("Python f", "Python f2"), False),
        (NEXT_RELEASE + TABLE + "| `Python h` is gone | speed | call `Python f` |\n", False),
        (NEXT_RELEASE + TABLE + "\n### Loading\n\n" + ROW, False),
        (NEXT_RELEASE + "## 0.2.0\n\n" + TABLE + ROW, False),
    ],
)
def test_a_break_needs_its_gain_and_upgrade_step_in_the_changelog(changelog, is_accepted):
    was, now = {"Python f": "(path)", "Python g": "()"}, {"Python f": "(*, path)"}
    refused = [] if is_accepted else ["Python f was (path), and is (*, path)"]
    assert frozen.breaks(was, now, changelog) == [*refused, "Python g is gone"]


def header_breaks(old, new):
    header = frozen.HEADER.read_text()
    assert header.count(old) == 1
    return frozen.breaks(c_facts.of_header(header), c_facts.of_header(header.replace(old, new)))


END_OF_PART = "    duct_switch storages;\n"
END_OF_RANGE = "} duct_range;"


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("size_t duct_dtype_size(duct_dtype dtype);", "", "function duct_dtype_size is gone"),
        ("future, double seconds)", "future, float seconds)", "function duct_future_poll was"),
        ("bool duct_stop_callback(", "int duct_stop_callback(", "callback duct_stop_callback was"),
        ("DUCT_GDS_OFF = 4", "DUCT_GDS_OFF = 5", "constant DUCT_GDS_OFF was"),
        ("DUCT_FILE_EXCLUSIVE = 16", "DUCT_FILE_EXCLUSIVE = 32", "DUCT_FILE_EXCLUSIVE was"),
        ("CURRENT (-1)", "CURRENT (-2)", "macro DUCT_GPU_CURRENT was"),
        ("#define DUCT_RANGE_INIT", "#define DUCT_SPAN_INIT", "macro DUCT_RANGE_INIT is gone"),
        ("start, stop, step;", "stop, start, step;", "field duct_slice.start was"),
        ("start, stop, step;", "start, stop, step, more;", "struct duct_slice was"),
        ("message[1016]", "message[2040]", "struct duct_error was"),
        ("uint32_t threads; ", "float threads; ", "field duct_engine_options.threads was"),
        (END_OF_PART, END_OF_PART + "int more;", "field duct_part.more is"),
    ],
)
@pytest.mark.long
def test_a_break_of_the_header_is_seen(old, new, named):
    assert any(named in each for each in header_breaks(old, new))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (END_OF_RANGE, "int more;" + END_OF_RANGE),
        ("DUCT_GDS_OFF = 4", "DUCT_GDS_OFF = 4, DUCT_GDS_MORE = 5"),
        ("future, double seconds);", "future, double limit); void duct_more(void);"),
    ],
)
def test_the_header_may_grow(old, new):
    assert header_breaks(old, new) == []


def test_a_new_symbol_needs_a_new_version():
    was = c_facts.of_library(BUILD / "libtensorduct.so")
    assert frozen.breaks(was, was | {"C symbol duct_more": "TENSORDUCT_9.9"}) == []
    assert frozen.breaks(was, was | {"C symbol duct_more": was["C symbol duct_load"]})
    assert frozen.breaks(was, was | {"C symbol duct_load": "TENSORDUCT_9.9"})


@pytest.mark.parametrize(
    ("function", "is_break"),
    [
        (lambda path, device=None, *rest, cast=True, **more: 0, False),
        (lambda path, device=None, *rest, new=1, cast=True, **more: 0, False),
        (lambda path="", device=None, *rest, cast=True, **more: 0, False),
        (lambda file, device=None, *rest, cast=True, **more: 0, True),
        (lambda path, /, device=None, *rest, cast=True, **more: 0, True),
        (lambda path, *rest, device=None, cast=True, **more: 0, True),
        (lambda path, device, *rest, cast=True, **more: 0, True),
        (lambda path, device=None, new=1, *rest, cast=True, **more: 0, True),
        (lambda path, device=None, *rest, cast=False, **more: 0, True),
        (lambda path, device=None, *rest, cast=True, new, **more: 0, True),
        (lambda path, device=None, *rest, **more: 0, True),
        (lambda path, device=None, *, cast=True, **more: 0, True),
        (lambda path, device=None, *rest, cast=True: 0, True),
    ],
)
def test_a_signature_must_take_every_old_call(function, is_break):
    was = python_facts.of_thing("f", lambda path, device=None, *rest, cast=True, **more: 0)
    assert bool(frozen.breaks(was, python_facts.of_thing("f", function))) == is_break


def test_a_lost_member_or_base_is_seen(monkeypatch):
    was = python_facts.of_thing("File", tensorduct.File)
    monkeypatch.delattr(tensorduct.File, "__enter__")
    now = python_facts.of_thing("File", tensorduct.File)
    assert frozen.breaks(was, now) == ["Python File.__enter__ is gone"]

    was = python_facts.of_thing("E", tensorduct.SliceError)
    now = python_facts.of_thing("E", type("E", (tensorduct.Error,), {}))
    assert "Python E is a builtins.IndexError is gone" in frozen.breaks(was, now)


def test_errors_go_by_their_public_names():
    kinds = [getattr(tensorduct, name) for name in tensorduct.__all__ if name.endswith("Error")]
    assert {kind.__module__ for kind in kinds} == {"tensorduct"}
