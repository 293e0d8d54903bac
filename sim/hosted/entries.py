"""Indexing every prefix that can become a cache entry, before any request is simulated.

Entries are numbered by segment and then by length. Along one prompt, a longer entry therefore has
the higher number, and a lookup follows `shorter` from the request's last breakpoint.
"""

from dataclasses import dataclass

import numpy as np

from sim.hosted.breakpoints import NO_BREAKPOINT, NO_TTL, Breakpoints
from sim.jit import inlined, kernel
from sim.workload.columns import Codes, Ints, Longs
from sim.workload.prefix_tree import find_owner
from sim.workload.workload import Workload

NO_ENTRY = -1
NEVER_EXPIRES_S = 2**31 - 1

ENTRY = np.dtype(
    [
        ("visible_us", np.int64),
        ("expires_us", np.int64),  # Zero until it is first written.
        ("passed_until_us", np.int64),  # The latest expiry of a stored prompt that contains it.
        # The last call with a breakpoint at it; unbounded at a divergence point.
        ("requested_until_s", np.int32),
        ("tokens", np.int32),
        ("position", np.int32),
        ("segment_id", np.int32),
        ("shorter", np.int32),
        ("ttl", np.int8),
    ],
    align=True,
)
SEGMENT_ENTRIES = np.dtype(
    [("live_until_us", np.int64), ("first", np.int32), ("shorter", np.int32)]
)


@dataclass(frozen=True)
class EntryTable:
    entries: np.ndarray
    segments: np.ndarray
    breakpoint_entries: Ints
    """A row for each request: its breakpoints' entries in ascending order, NO_ENTRY first."""
    ttl: Codes
    """Each breakpoint's TTL: its own or, if that is longer, one of a breakpoint after it."""


def build_entry_table(
    workload: Workload, breakpoints: Breakpoints, lengths: Ints, last_call_s: Ints, at_forks: bool
) -> EntryTable:
    """`lengths` has each model's shortest and longest entry, `last_call_s` each row's last call.

    With `at_forks`, every divergence point is also an entry.
    """
    prefix_tree, requests = workload.prefix_tree, workload.requests
    paths = prefix_tree.parent_segment_id, prefix_tree.fork_tokens, requests.segment_id
    forks = (prefix_tree.parent_segment_id.astype(np.int64) << 32 | prefix_tree.fork_tokens)[
        : len(prefix_tree) * at_forks
    ]
    keys = [
        _encode_keys(*paths, tokens, ttl, requests.model, lengths)
        for tokens, ttl in zip(breakpoints.tokens, breakpoints.ttl, strict=True)
    ]
    listed, key_count = np.empty(len(forks) + len(keys) * len(workload), np.int64), 0
    for column_keys in (forks, *keys):
        key_count += _copy_changed_keys(column_keys, listed[key_count:])
    listed[:key_count].sort()
    distinct = listed[: _copy_changed_keys(listed[:key_count], listed)]
    entries, segments = (
        np.zeros(len(distinct), ENTRY),
        np.zeros(len(prefix_tree) + 1, SEGMENT_ENTRIES),
    )
    _link_entries(
        distinct, prefix_tree.parent_segment_id, prefix_tree.fork_tokens, entries, segments
    )
    breakpoint_entries = np.full((len(workload), max(len(keys), 1)), NO_ENTRY, np.int32)
    ttl = np.full(breakpoint_entries.shape, NO_TTL, np.int8)
    for column in zip(keys, breakpoints.position, breakpoints.ttl, strict=True):
        _insert_breakpoint(*column, last_call_s, entries, segments, breakpoint_entries, ttl)
    _apply_longest_ttls(breakpoint_entries, ttl)
    return EntryTable(entries, segments, breakpoint_entries, ttl)


@kernel
def _copy_changed_keys(keys: Longs, target: Longs) -> int:
    """Copy each key that is valid and differs from the last one copied, and return the count."""
    key_count, last_key = 0, -1
    for key in keys:
        if key >= 0 and key != last_key:
            target[key_count], key_count, last_key = key, key_count + 1, key
    return key_count


@kernel
def _encode_keys(
    parent: Ints,
    fork_tokens: Ints,
    segment_id: Ints,
    tokens: Ints,
    ttl: Codes,
    model: Ints,
    lengths: Ints,
) -> Longs:
    keys = np.empty(len(segment_id), np.int64)
    for row in range(len(keys)):
        shortest, longest, keys[row] = lengths[model[row], 0], lengths[model[row], 1], -1
        if ttl[row] != NO_BREAKPOINT and max(shortest, 1) <= tokens[row] <= longest:
            owner = find_owner(parent, fork_tokens, segment_id[row], tokens[row])
            keys[row] = np.int64(owner) << 32 | tokens[row]
    return keys


@inlined
def _find_longest_entry(
    entries: np.ndarray, segments: np.ndarray, segment_id: int, tokens: int
) -> int:
    low, high = np.int64(segments[segment_id]["first"]), np.int64(segments[segment_id + 1]["first"])
    if low == high or entries[low]["tokens"] > tokens:
        return int(segments[segment_id]["shorter"])
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if entries[middle]["tokens"] <= tokens else (low, middle)
    return int(low)


@kernel
def _link_entries(
    keys: Longs, parent: Ints, fork_tokens: Ints, entries: np.ndarray, segments: np.ndarray
) -> None:
    entry_id = 0
    for segment_id in range(len(parent)):
        shorter = NO_ENTRY
        if parent[segment_id] >= 0:
            shorter = _find_longest_entry(
                entries, segments, parent[segment_id], fork_tokens[segment_id]
            )
        if shorter != NO_ENTRY:
            entries[shorter]["requested_until_s"] = NEVER_EXPIRES_S
        segments[segment_id]["shorter"] = shorter
        while entry_id < len(keys) and keys[entry_id] >> 32 == segment_id:
            entry = entries[entry_id]
            entry["tokens"], entry["segment_id"], entry["shorter"] = (
                keys[entry_id] & 0xFFFFFFFF,
                segment_id,
                shorter,
            )
            shorter, entry_id = entry_id, entry_id + 1
        segments[segment_id + 1]["first"] = entry_id


@kernel
def _insert_breakpoint(
    keys: Longs,
    position: Ints,
    own_ttl: Codes,
    last_call_s: Ints,
    entries: np.ndarray,
    segments: np.ndarray,
    breakpoint_entries: Ints,
    ttl: Codes,
) -> None:
    """Sort one more breakpoint into each row, through its first slot, which is still free."""
    entry, last_key = NO_ENTRY, -1
    for row in range(len(keys)):
        if keys[row] < 0:
            continue
        if keys[row] != last_key:
            last_key = keys[row]
            entry = _find_longest_entry(entries, segments, last_key >> 32, last_key & 0xFFFFFFFF)
        entries[entry]["position"] = max(entries[entry]["position"], position[row])
        requested_until_s = max(entries[entry]["requested_until_s"], last_call_s[row])
        entries[entry]["requested_until_s"] = requested_until_s
        slot = 0
        while slot + 1 < breakpoint_entries.shape[1] and breakpoint_entries[row, slot + 1] < entry:
            breakpoint_entries[row, slot], ttl[row, slot] = (
                breakpoint_entries[row, slot + 1],
                ttl[row, slot + 1],
            )
            slot += 1
        breakpoint_entries[row, slot], ttl[row, slot] = entry, own_ttl[row]


@kernel
def _apply_longest_ttls(breakpoint_entries: Ints, ttl: Codes) -> None:
    """A token is billed once, at the longest TTL of the breakpoints that cover it."""
    for row in range(len(breakpoint_entries)):
        longest = NO_TTL
        for slot in range(breakpoint_entries.shape[1] - 1, -1, -1):
            longest = max(longest, int(ttl[row, slot]))
            ttl[row, slot] = longest
        for slot in range(1, breakpoint_entries.shape[1]):
            if breakpoint_entries[row, slot] == breakpoint_entries[row, slot - 1]:
                ttl[row, slot] = ttl[row, slot - 1]
        while (
            breakpoint_entries[row, -1] != NO_ENTRY and ttl[row, -1] == NO_TTL
        ):  # Nothing covers it.
            for slot in range(breakpoint_entries.shape[1] - 1, 0, -1):
                breakpoint_entries[row, slot], ttl[row, slot] = (
                    breakpoint_entries[row, slot - 1],
                    ttl[row, slot - 1],
                )
            breakpoint_entries[row, 0] = NO_ENTRY
