"""Which modules stay in memory, and which are read together. A module is known by its number."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

# A job of this size hides the cost of starting it, and is large enough for the GPU's decoder.
_GROUP_BYTES = 256 << 20
# Jobs share the link, so several may end at nearly the same time. With this many, the first buffer
# is free again before the last job has ended.
_GROUPS_AHEAD = 6


class Plan(NamedTuple):
    resident: set[int]
    groups: list[list[int]]
    """Every module, in the expected order of use. The last group is followed by `groups[loop]`."""
    loop: int
    window: int
    """The bytes for modules that are not resident."""


def spread(modules: Sequence[int], sizes: Sequence[int], room: int) -> list[int]:
    """As many as fit, evenly spaced, so that the link has work while each of them computes."""
    total = sum(sizes[each] for each in modules)
    chosen, passed, taken = [], 0, 0
    for each in modules:
        passed += sizes[each]
        if (taken + sizes[each]) * total <= passed * room:
            chosen.append(each)
            taken += sizes[each]
    return chosen


def _grouped(
    modules: Sequence[int], sizes: Sequence[int], resident: set[int], limit: int
) -> list[list[int]]:
    groups: list[list[int]] = []
    filled = 0
    for each in modules:
        own = 0 if each in resident else sizes[each]
        if not groups or (own and filled and filled + own > limit):
            groups.append([])
            filled = 0
        groups[-1].append(each)
        filled += own
    return groups


def _first_residents(
    sizes: Sequence[int], repeated: Collection[int], budget: int, window: int
) -> tuple[set[int], int]:
    """Those that would hold up the reading, and the window that the others need. A large module
    leaves no room to read ahead, and a repeated one would be read several times."""
    by_size = sorted(range(len(sizes)), key=lambda each: -sizes[each])
    large = [each for each in by_size if sizes[each] > window // 3]
    rest = sizes[by_size[len(large)]] if len(large) < len(sizes) else 0
    large_bytes = sum(sizes[each] for each in large)
    if large_bytes + max(3 * rest, window // 2) <= budget:
        resident, window = set(large), min(window, budget - large_bytes)
    else:
        resident, window = set(), min(budget, max(window, 3 * sizes[by_size[0]]))
    room = budget - window - sum(sizes[each] for each in resident)
    for each in repeated:
        if each not in resident and sizes[each] <= room:
            resident.add(each)
            room -= sizes[each]
    return resident, window


def make(
    sizes: Sequence[int], order: Sequence[int], repeated: Collection[int], budget: int
) -> Plan:
    """`order` is that of a pass, and `repeated` are used at several points of it. The modules that
    it lacks are expected before it, as an encoder comes before the passes of a decoder."""
    others = sorted(set(range(len(sizes))).difference(order))
    window = min(_GROUPS_AHEAD * _GROUP_BYTES, budget // 2)
    if sum(sizes) <= budget:
        resident, window = set(range(len(sizes))), 0
    else:
        resident, window = _first_residents(sizes, repeated, budget, window)
        for modules in order, others:
            room = budget - window - sum(sizes[each] for each in resident)
            resident.update(spread([at for at in modules if at not in resident], sizes, room))
        window = budget - sum(sizes[each] for each in resident)
    limit = min(_GROUP_BYTES, window // _GROUPS_AHEAD)
    first = _grouped(others, sizes, resident, limit)
    return Plan(resident, first + _grouped(order, sizes, resident, limit), len(first), window)
