"""A provider's cache: one pass, in time order, over requests and pings."""

from typing import NamedTuple

import numpy as np

from sim.hosted.entries import NO_ENTRY
from sim.jit import inlined, kernel
from sim.outcome.outcome import MissReason
from sim.workload.columns import Codes, Ints, Longs

REQUEST, PROMPT_PING, SHARED_PING = range(3)
STYLES = ("markers", "named", "automatic", "units")
MARKERS, NAMED, AUTOMATIC, UNITS = range(len(STYLES))
RENEWALS = ("written", "shortest", "none")
AS_WRITTEN, BY_SHORTEST, NOT_RENEWED = range(len(RENEWALS))
_NONE, _EXPIRED, _LOST_EARLY = (
    int(MissReason.NONE),
    int(MissReason.EXPIRED),
    int(MissReason.LOST_EARLY),
)
_NOT_YET_VISIBLE, _BEYOND_LOOKBACK = (
    int(MissReason.NOT_YET_VISIBLE),
    int(MissReason.BEYOND_LOOKBACK),
)


class CallColumns(NamedTuple):
    """The cache's inputs for each request, then its outputs."""

    begun_by_us: Longs
    prompt_tokens: Ints
    end_tokens: Ints
    """The last cacheable point."""
    shared_tokens: Ints
    surviving_tokens: Ints
    """It cannot read entries longer than this."""
    warm_from_tokens: Ints
    warm_to_tokens: Ints
    stored_tokens: Ints
    limit: Codes


class KernelRules(NamedTuple):
    """`CacheRules` and `Ttft` as numeric kernel parameters."""

    style: int
    min_tokens: int
    step_tokens: int
    lookback: int
    explicit_lookback: bool
    upgrade_rewrites: bool
    renewal: int
    renew_nested: bool
    shortest_ttl_us: int
    base_us: float
    prefill_token_us: float
    read_token_us: float


@kernel
def simulate_calls(
    now_us: Longs,
    rows: Ints,
    kinds: Codes,
    rules: KernelRules,
    ttls_us: Longs,
    calls: CallColumns,
    breakpoint_entries: Ints,
    ttl: Codes,
    entries: np.ndarray,
    segments: np.ndarray,
    read_tokens: Longs,
    written_tokens: Longs,
) -> None:
    """Advance `entries` and `segments`, and add up what the calls read and write.

    The sums are indexed by whether the call is a ping, then by row and, for writes, by TTL.
    """
    for event in range(len(rows)):
        row, kind, time_us = rows[event], kinds[event], now_us[event]
        prompt_tokens = (
            calls.shared_tokens[row] if kind == SHARED_PING else calls.prompt_tokens[row]
        )
        first, stop = 0, breakpoint_entries.shape[1]
        while first < stop and breakpoint_entries[row, first] == NO_ENTRY:
            first += 1
        while stop > first and entries[breakpoint_entries[row, stop - 1]]["tokens"] > prompt_tokens:
            stop -= 1
        if first == stop:
            continue

        surviving = calls.surviving_tokens[row] if kind == REQUEST else prompt_tokens
        hit, stored, limit = _match_prefix(
            rules,
            time_us,
            breakpoint_entries,
            ttl,
            row,
            first,
            stop,
            calls.end_tokens[row],
            surviving,
            entries,
            segments,
        )
        read = 0 if hit == NO_ENTRY else int(entries[hit]["tokens"])
        if rules.style >= AUTOMATIC:
            read -= read % rules.step_tokens
            read *= read >= rules.min_tokens
        last_tokens = int(entries[breakpoint_entries[row, stop - 1]]["tokens"])
        if kind == REQUEST:
            if read >= calls.warm_from_tokens[row]:
                read = max(read, min(int(calls.warm_to_tokens[row]), last_tokens))
            calls.stored_tokens[row] = max(stored, read)
            calls.limit[row] = limit if stored > read else _NONE

        is_ping, billed = int(kind != REQUEST), read
        read_tokens[is_ping, row] += read
        for slot in range(first, stop):
            tokens = int(entries[breakpoint_entries[row, slot]]["tokens"])
            if tokens > billed:
                written_tokens[is_ping, row, ttl[row, slot]] += tokens - billed
                billed = tokens

        visible = time_us + int(
            rules.base_us
            + (prompt_tokens - read) * rules.prefill_token_us
            + read * rules.read_token_us
        )
        if kind == REQUEST:
            visible = min(visible, calls.begun_by_us[row])
        # The client waits for a named cache to exist; elsewhere, calls of one instant all miss.
        visible = time_us if rules.style == NAMED else max(visible, time_us + 1)
        if rules.style >= AUTOMATIC:
            longest = breakpoint_entries[row, stop - 1]
            _write_all_prefixes(
                rules, time_us, visible, longest, ttl[row, stop - 1], ttls_us, entries, segments
            )
            if kind == REQUEST:  # A unit also ends after the answer.
                stop = breakpoint_entries.shape[1]
        elif hit != NO_ENTRY:
            _refresh_hit(rules, time_us, hit, ttls_us, entries, segments)
        for slot in range(first, stop):
            entry_id = breakpoint_entries[row, slot]
            if (
                rules.style < AUTOMATIC
                and entries[entry_id]["tokens"] <= read
                and _is_live(entries, entry_id, time_us)
            ):
                _refresh_entry(rules, time_us, entry_id, ttls_us, entries, segments)
            else:
                _write_entry(time_us, visible, entry_id, ttl[row, slot], ttls_us, entries, segments)


@inlined
def _is_live(entries: np.ndarray, entry_id: int, time_us: int) -> bool:
    return bool(time_us < entries[entry_id]["expires_us"])  # Arriving exactly at expiry is a miss.


@inlined
def _match_prefix(
    rules: KernelRules,
    time_us: int,
    breakpoint_entries: Ints,
    ttl: Codes,
    row: int,
    first: int,
    stop: int,
    end_tokens: int,
    surviving_tokens: int,
    entries: np.ndarray,
    segments: np.ndarray,
) -> tuple[int, int, int]:
    """Return the longest readable entry, the longest ever stored, and its `MissReason`."""
    slot, stored_tokens, limit = stop - 1, 0, _NONE
    entry_id, searching_from = int(breakpoint_entries[row, slot]), -1
    while entry_id != NO_ENTRY:
        entry = entries[entry_id]
        while slot >= first and breakpoint_entries[row, slot] >= entry_id:
            marker = entries[breakpoint_entries[row, slot]]
            if rules.style == MARKERS and (
                rules.explicit_lookback or marker["tokens"] == end_tokens
            ):
                searching_from = marker["position"]
            slot -= 1
        if entry["expires_us"] > 0:
            within_reach = (
                rules.style >= AUTOMATIC
                or breakpoint_entries[row, slot + 1] == entry_id
                or (searching_from >= 0 and searching_from - entry["position"] < rules.lookback)
            )
            if not _is_live(entries, entry_id, time_us):
                miss_reason = _EXPIRED
            elif time_us < entry["visible_us"]:
                miss_reason = _NOT_YET_VISIBLE
            elif not within_reach:
                miss_reason = _BEYOND_LOOKBACK
            elif entry["tokens"] > surviving_tokens:
                miss_reason = _LOST_EARLY
            elif rules.upgrade_rewrites and entry["ttl"] < ttl[row, slot + 1]:
                miss_reason = _NONE
            else:
                return entry_id, stored_tokens, limit
            if stored_tokens == 0:
                stored_tokens, limit = entry["tokens"], miss_reason
        segment_id = segments[entry["segment_id"]]
        # Skipping a segment that has wholly expired keeps a long session's misses cheap.
        all_expired = stored_tokens > 0 and time_us >= segment_id["live_until_us"]
        entry_id = int(segment_id["shorter"] if all_expired else entry["shorter"])
    return NO_ENTRY, stored_tokens, limit


@inlined
def _extend_expiry(entry_id: int, until_us: int, entries: np.ndarray, segments: np.ndarray) -> None:
    entry = entries[entry_id]
    entry["expires_us"] = max(entry["expires_us"], until_us)
    segment_id = segments[entry["segment_id"]]
    segment_id["live_until_us"] = max(segment_id["live_until_us"], until_us)


@inlined
def _write_entry(
    time_us: int,
    visible: int,
    entry_id: int,
    ttl: int,
    ttls_us: Longs,
    entries: np.ndarray,
    segments: np.ndarray,
) -> None:
    entry = entries[entry_id]
    if _is_live(entries, entry_id, time_us):
        visible, ttl = min(visible, entry["visible_us"]), max(ttl, entry["ttl"])
    entry["visible_us"], entry["ttl"] = visible, ttl
    _extend_expiry(entry_id, time_us + ttls_us[ttl], entries, segments)


@inlined
def _refresh_entry(
    rules: KernelRules,
    time_us: int,
    entry_id: int,
    ttls_us: Longs,
    entries: np.ndarray,
    segments: np.ndarray,
) -> None:
    if rules.renewal == AS_WRITTEN:
        _extend_expiry(entry_id, time_us + ttls_us[entries[entry_id]["ttl"]], entries, segments)
    elif rules.renewal == BY_SHORTEST:
        _extend_expiry(entry_id, time_us + rules.shortest_ttl_us, entries, segments)


@inlined
def _refresh_hit(
    rules: KernelRules,
    time_us: int,
    entry_id: int,
    ttls_us: Longs,
    entries: np.ndarray,
    segments: np.ndarray,
) -> None:
    while entry_id != NO_ENTRY:
        if _is_live(entries, entry_id, time_us):
            _refresh_entry(rules, time_us, entry_id, ttls_us, entries, segments)
        entry_id = entries[entry_id]["shorter"] if rules.renew_nested else NO_ENTRY


@inlined
def _write_all_prefixes(
    rules: KernelRules,
    time_us: int,
    visible: int,
    entry_id: int,
    ttl: int,
    ttls_us: Longs,
    entries: np.ndarray,
    segments: np.ndarray,
) -> None:
    """Store every prefix of a prompt or, as units, the longest that an earlier prompt shares."""
    seeking, longer = True, entry_id
    while entry_id != NO_ENTRY:
        entry = entries[entry_id]
        seen_before = time_us < entry["passed_until_us"]
        if _is_live(entries, entry_id, time_us) and entry["visible_us"] <= time_us:
            _refresh_entry(rules, time_us, entry_id, ttls_us, entries, segments)
        elif rules.style == AUTOMATIC or (seeking and seen_before):
            _write_entry(time_us, visible, entry_id, ttl, ttls_us, entries, segments)
        seeking = seeking and not seen_before
        entry["passed_until_us"] = time_us + ttls_us[ttl]
        # Dropping entries at which no lookup can end keeps a long session's cost linear.
        if entry["requested_until_s"] < time_us / 1e6 and _can_substitute(
            entries, longer, entry_id, time_us
        ):
            entries[longer]["shorter"] = entry["shorter"]
        else:
            longer = entry_id
        entry_id = entry["shorter"]


@inlined
def _can_substitute(entries: np.ndarray, longer: int, entry_id: int, time_us: int) -> bool:
    """Whether the longer entry can be read whenever the other one can."""
    entry, other = entries[longer], entries[entry_id]
    expiry_us = entry["expires_us"] >= other["expires_us"] and entry["ttl"] >= other["ttl"]
    return bool(expiry_us and entry["visible_us"] <= time_us)
