"""Claude Code transcripts: the files under ~/.claude/projects.

Rows form a tree by `parentUuid`. One response is logged as several rows, and a resumed or forked
session repeats the rows of its history, so rows are matched to requests by their ids and counts.
"""

from collections.abc import Hashable, Sequence
from datetime import datetime
from itertools import chain, takewhile
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from sim.notes import Note
from sim.readers.agents import common
from sim.readers.agents.common import TokenCount, UsageDecoder
from sim.readers.calls import COMPACTION, PREFIX_CHANGED, UNKNOWN, Calls, Labels
from sim.readers.input_file import InputFile
from sim.readers.usage.iterations import expand_iterations
from sim.readers.usage.normalization import (
    REFUSED,
    UsageRecord,
    parse_iterations,
    parse_price_modifiers,
)
from sim.scenario.scenario import Scenario

_INVALIDATION_REASONS = {"system_changed", "tools_changed", "messages_changed"}
_COMPACTION_SUBTYPES = {"compact_boundary", "microcompact_boundary"}
# Some versions log only the output count at the start of the stream.
_MAX_PLACEHOLDER_TOKENS = 30


class _WritesByTtl(msgspec.Struct, gc=False):
    ephemeral_5m_input_tokens: TokenCount | None = None
    ephemeral_1h_input_tokens: TokenCount | None = None


class _AnthropicUsage(msgspec.Struct, gc=False):
    input_tokens: TokenCount | None = None
    cache_read_input_tokens: TokenCount | None = None
    cache_creation_input_tokens: TokenCount | None = None
    cache_creation: _WritesByTtl | None = None
    output_tokens: TokenCount | None = None
    service_tier: str | None = None
    speed: str | None = None
    inference_geo: str | None = None
    iterations: list[msgspec.Raw] | None = None
    """Each sampling iteration. With several, the other counts cover only some of them."""


class _TypedObject(msgspec.Struct, gc=False):
    type: str | None = None


class _Diagnostics(msgspec.Struct, gc=False):
    cache_miss_reason: _TypedObject | None = None


class _Message(msgspec.Struct, gc=False):
    id: str | None = None
    model: str | None = None
    content: list[_TypedObject | str] | str | None = None
    stop_reason: str | None = None
    usage: msgspec.Raw = msgspec.Raw()
    diagnostics: _Diagnostics | None = None


class _ProgressData(msgspec.Struct, gc=False, rename="camel"):
    agent_id: str | None = None
    message: _TranscriptRow | str | None = None


class _TranscriptRow(msgspec.Struct, gc=False, rename="camel"):
    type: str | None = None
    subtype: str | None = None
    uuid: str | None = None
    parent_uuid: str | None = None
    logical_parent_uuid: str | None = None
    request_id: str | None = None
    session_id: str | None = None
    agent_id: str | None = None
    parent_tool_use_id: str | None = msgspec.field(default=None, name="parentToolUseID")
    is_sidechain: bool | None = None
    timestamp: datetime | int | None = None
    message: _Message | str | None = None
    data: _ProgressData | list[Any] | str | None = None


class _TranscriptCall(msgspec.Struct, eq=False, gc=False):
    usage: _AnthropicUsage
    sent_at: datetime
    response_at: datetime
    previous_index: int
    turn: int
    label_code: int
    message_id: str
    first_uuid: str | None
    index: int
    file: InputFile
    request_id: str | None
    session: str | None = None
    """That of the latest row, which may be a copy; so is `logged_at`."""
    logged_at: datetime | None = None
    stop_reason: str | None = None


_NO_WRITES = _WritesByTtl()
_ROW_DECODER = msgspec.json.Decoder(_TranscriptRow, strict=False)

# A conversation's state at a row: its last call, when the next could be sent, whether it has had
# a user message or a compaction since, and its sub-agent id. A plain tuple, for speed.
_State = tuple[_TranscriptCall | None, datetime | None, bool, bool, str | None]


def read_files(files: Sequence[InputFile], scenario: Scenario) -> Calls:
    reader = _TranscriptReader(UsageDecoder(_AnthropicUsage, scenario.log))
    for file in common.sort_files(files):
        reader.add_file(file)
        file.check_limit("requests", len(reader.calls), "Give fewer files.")
    return _build_calls(reader, files)


class _TranscriptReader:
    file: InputFile
    project: str

    def __init__(self, usage_decoder: UsageDecoder[_AnthropicUsage]) -> None:
        self.usage_decoder = usage_decoder
        self.calls: list[_TranscriptCall] = []
        self.label_codes: dict[tuple[Any, ...], int] = {}  # By session, model, project and cause.
        self._call_by_request: dict[tuple[str | None, str], _TranscriptCall] = {}
        self._calls_by_counts: dict[Hashable, list[_TranscriptCall]] = {}

    def add_file(self, file: InputFile) -> None:
        self.file, self.project = file, _get_project(file.path)
        states: dict[str | None, _State] = {}
        latest: dict[str | None, _State] = {}  # By sub-agent, for rows whose parent is missing.
        for rows in common.iter_row_batches(file, _ROW_DECODER):
            inner_rows = [_get_inner_row(row) if row.type == "progress" else row for row in rows]
            texts = [
                message.usage
                for row in inner_rows
                if row and type(message := row.message) is _Message and message.usage
            ]
            self._usages = iter(self.usage_decoder.decode(texts, file))
            for row, inner_row in zip(rows, inner_rows, strict=True):
                state = states.get(row.parent_uuid or row.logical_parent_uuid or "")
                if state is None or (row.is_sidechain and not state[4]):
                    # Inline sub-agents have no id, so their first row identifies them.
                    agent = (row.agent_id or row.uuid) if row.is_sidechain else None
                    state = latest.get(agent) or (None, None, False, False, agent)
                if inner_row is row:
                    state = self._advance_state(state, row, row.session_id)
                    if row.uuid or row.message:  # Other rows are metadata, such as a title.
                        latest[state[4]] = state
                elif inner_row and type(row.data) is _ProgressData:
                    agent = row.data.agent_id or row.parent_tool_use_id or "nested"
                    inner_state = latest.get(agent) or (None, None, False, False, agent)
                    latest[agent] = self._advance_state(inner_state, inner_row, row.session_id)
                states[row.uuid] = state

    def _advance_state(self, state: _State, row: _TranscriptRow, session: str | None) -> _State:
        """Return the conversation's state after `row`, and record the call that it logs."""
        previous, sent_at, is_new_turn, is_compacted, agent = state
        message, time = row.message, row.timestamp
        if type(time) is not datetime:
            time = None
        if type(message) is not _Message:
            if row.subtype == "api_error":  # The request was retried.
                return previous, time, is_new_turn, is_compacted, agent
            is_compaction = row.subtype in _COMPACTION_SUBTYPES
            return (previous, time, True, True, agent) if is_compaction else state
        if (usage := next(self._usages) if message.usage else None) is None:
            if row.type != "user":
                return state
            blocks = message.content
            first = blocks[0] if type(blocks) is list and blocks else None
            is_tool_result = type(first) is _TypedObject and first.type == "tool_result"
            return previous, time, is_new_turn or not is_tool_result, is_compacted, agent
        message_id = message.id or row.request_id or row.uuid or str(time)
        read, written = usage.cache_read_input_tokens, usage.cache_creation_input_tokens
        has_prompt = (
            read or written or usage.input_tokens or self.parse_iterations(usage, self.file)
        )
        call = self._call_by_request.get((row.request_id, message_id)) if row.request_id else None
        if not call and previous and previous.message_id == message_id:
            # Tool results may come between the rows of a response whose counts are not final.
            is_incomplete = not (has_prompt and previous.usage.output_tokens)
            if sent_at is previous.logged_at or (is_incomplete and not is_new_turn):
                call = previous
        counts_key = message_id, usage.input_tokens, read, written
        candidates = self._calls_by_counts.setdefault(counts_key, [])
        if call or (call := _find_original(candidates, row, session) if candidates else None):
            # Until the stream ends, the output count is a placeholder, as is a gateway's input.
            if (output := usage.output_tokens or 0) >= (call.usage.output_tokens or 0):
                call.usage = usage if has_prompt else replace(call.usage, output_tokens=output)
        elif not has_prompt or message.model == "<synthetic>":
            self.file.skipped[common.NO_CALL] += 1
            return state
        elif time is None:
            self.file.skipped[common.NO_TIME] += 1
            return state
        else:
            reason = message.diagnostics and message.diagnostics.cache_miss_reason
            cause = PREFIX_CHANGED if reason and reason.type in _INVALIDATION_REASONS else None
            conversation = self.project, session or str(self.file.path), agent
            labels = (
                conversation,
                message.model,
                self.project,
                COMPACTION if is_compacted else cause,
            )
            code, index = (
                self.label_codes.setdefault(labels, len(self.label_codes)),
                len(self.calls),
            )
            follows = previous.index if previous else UNKNOWN
            turn = previous.turn if previous and not is_new_turn else index
            call = _TranscriptCall(
                usage,
                sent_at or time,
                time,
                follows,
                turn,
                code,
                message_id,
                row.uuid,
                index,
                self.file,
                row.request_id or message.id,
            )
            self.calls.append(call)
        if row.request_id:
            self._call_by_request[row.request_id, message_id] = call
        if not candidates or candidates[-1] is not call:
            candidates.append(call)
        call.session, call.logged_at = session, time
        call.stop_reason = message.stop_reason or call.stop_reason
        return call, time, False, False, agent

    def parse_iterations(self, usage: _AnthropicUsage, file: InputFile) -> list[UsageRecord]:
        try:
            entries = [*map(msgspec.json.decode, usage.iterations or ())]
            return parse_iterations(entries, self.usage_decoder.fields)
        except ValueError as error:
            raise file.make_error(None, str(error)) from None


def _get_inner_row(row: _TranscriptRow) -> _TranscriptRow | None:
    """Return the sub-agent's row that a progress row contains."""
    inner_row = row.data.message if type(row.data) is _ProgressData else None
    return inner_row if type(inner_row) is _TranscriptRow else None


def _find_original(
    candidates: list[_TranscriptCall], row: _TranscriptRow, session: str | None
) -> _TranscriptCall | None:
    """Return the call that `row` repeats. Some relays give all responses one message id."""
    for call in reversed(candidates):
        is_copy = row.timestamp in (call.response_at, call.logged_at)
        if is_copy or call.session == session or (row.uuid and call.first_uuid == row.uuid):
            return call
    return None


def _build_calls(reader: _TranscriptReader, files: Sequence[InputFile]) -> Calls:
    values = np.fromiter(chain.from_iterable(map(_get_values, reader.calls)), np.float64)
    sent_s, response_s, *columns = values.reshape(-1, 12).T
    uncached, read, written, short, long, output = np.array(columns[:6], np.int64)
    follows, turn, label_code, modifiers = np.array(columns[6:], np.int64)
    written = np.where(written > 0, written, short + long.clip(0))  # Some relays omit the sum.
    prompt = uncached + read + written
    common.validate_counts(files, prompt, output)
    iterations = {
        call.index: records
        for call in reader.calls
        if (entries := call.usage.iterations)
        and (len(entries) > 1 or not prompt[call.index])
        and (records := reader.parse_iterations(call.usage, call.file))
    }
    stop_reason = Labels.from_values([call.stop_reason for call in reader.calls])
    is_refused = stop_reason.map_names("refusal".__eq__, bool) & (output == 0)
    for index, records in iterations.items():
        is_refused[index] &= not any(record.output_tokens for record in records)
    files[0].skipped[REFUSED] += int(is_refused.sum())
    while (follows_refused := (follows != UNKNOWN) & is_refused[follows]).any():
        follows[follows_refused] = follows[follows[follows_refused]]
    # A queued message has the timestamp at which it was typed.
    sent_s = np.where(follows == UNKNOWN, sent_s, np.maximum(sent_s, response_s[follows]))
    session, model, project, cause = (
        Labels.from_values(labels[column] for labels in reader.label_codes)[label_code]
        for column in range(4)
    )
    notes = sorted(reader.usage_decoder.notes)
    is_unfinished = (stop_reason.codes == UNKNOWN) & (output <= _MAX_PLACEHOLDER_TOKENS)
    if is_unfinished.sum() > 0.05 * len(output):
        notes.insert(0, Note("readers.partial_output", share=float(is_unfinished.mean())))
    calls = Calls.from_columns(
        time_s=np.minimum(sent_s, response_s),
        prompt_tokens=prompt,
        output_tokens=output,
        read_tokens=read,
        written_tokens=written,
        written_long_tokens=np.minimum(long, written),
        turn=turn,
        response_started_by_s=response_s,
        price_modifiers=modifiers,
        follows=follows,
        session=session,
        session_id=common.format_session_ids(session),
        request_id=Labels.from_values([call.request_id for call in reader.calls]),
        model=model,
        project=_shorten_project_names(project),
        cause=cause,
        origin=common.describe_files(files),
        format="Claude Code transcripts",
        is_dated=True,
        notes=tuple(notes),
    )
    billed = np.cumsum(~is_refused) - 1
    iterations = {billed[i]: records for i, records in iterations.items() if not is_refused[i]}
    calls = expand_iterations(calls.take(~is_refused), iterations)
    is_sub_agent = calls.session.map_names(lambda name: name[-1] is not None, bool)
    return common.label_sub_agents(calls, is_sub_agent)


def _get_values(call: _TranscriptCall) -> tuple[float, ...]:
    usage = call.usage
    writes = usage.cache_creation or _NO_WRITES
    return (
        call.sent_at.timestamp(),
        call.response_at.timestamp(),
        usage.input_tokens or 0,
        usage.cache_read_input_tokens or 0,
        usage.cache_creation_input_tokens or 0,
        writes.ephemeral_5m_input_tokens or 0,
        UNKNOWN if writes.ephemeral_1h_input_tokens is None else writes.ephemeral_1h_input_tokens,
        usage.output_tokens or 0,
        call.previous_index,
        call.turn,
        call.label_code,
        parse_price_modifiers(usage.service_tier, usage.speed, usage.inference_geo),
    )


def _get_project(path: Path) -> str:
    """A project's directory holds SESSION.jsonl, and further files in SESSION/subagents/."""
    parts = path.absolute().parts[:-1]
    return str(Path(*parts[: parts.index("subagents") - 1] if "subagents" in parts else parts))


def _shorten_project_names(project: Labels) -> Labels:
    """Remove the parent that all projects share, so that moving a log keeps their names."""
    directories = [*map(Path, project.names)]
    parents = zip(*(path.parent.parts for path in directories), strict=False)
    shared_count = len([*takewhile(lambda parts: len(set(parts)) == 1, parents)])
    return Labels(project.codes, ["/".join(path.parts[shared_count:]) for path in directories])
