import bz2
import gzip
import lzma
import os
import subprocess
import sys

import pyarrow
import pytest

from sim import limits
from sim.errors import InputError
from sim.readers import read_workload
from sim.scenario.settings import validate_settings
from tests.readers.samples import CALLS, SAMPLES, write_files
from tests.readers.workbooks import write_workbook

COMPRESSORS = {
    "plain": bytes,
    "gzip": gzip.compress,
    "xz": lzma.compress,
    "bzip2": bz2.compress,
    "zstd": lambda content: pyarrow.compress(content, "zstd", asbytes=True),
}
TRACE = SAMPLES["mooncake"]["t.jsonl"]


def load_workload(*paths, **settings):
    return read_workload(paths, validate_settings(settings, "test"))


@pytest.mark.parametrize("compression", COMPRESSORS)
@pytest.mark.parametrize("name", SAMPLES)
def test_format_is_detected_from_content(tmp_path, name, compression):
    files = {
        f"file{index}": COMPRESSORS[compression](text)
        for index, text in enumerate(SAMPLES[name].values())
    }
    assert len(load_workload(write_files(tmp_path, files))) == len(CALLS)


def test_other_files_in_a_directory_are_counted(tmp_path):
    others = {
        "LICENSE": b"Permission is granted, free of charge\n",
        "MANIFEST.csv": b"file,rows\na,3\n",
        "README.md": b"# Format\n" + SAMPLES["csv"]["t.csv"],
        "index.json": b'{"version": 1, "entries": []}',
        "broken.json": b'{\n"a": ',
        "picture.png": bytes(range(256)) * 400,
        "empty": b"",
    }
    write_files(tmp_path, SAMPLES["claude_code"] | others)
    write_files(tmp_path / "tool-results", SAMPLES["mooncake"])
    workload = load_workload(tmp_path)
    assert len(workload) == len(CALLS)
    assert workload.source.skipped == {"files that are no trace or log": len(others)}


def test_file_that_is_reached_twice_counts_once(tmp_path):
    write_files(tmp_path, SAMPLES["mooncake"])
    (tmp_path / "loop").symlink_to(tmp_path)
    assert len(load_workload(tmp_path, tmp_path / "t.jsonl")) == len(CALLS)


@pytest.mark.parametrize("name", ["mooncake", "csv", "export"])
def test_copy_of_a_file_counts_once(tmp_path, name):
    (content,) = SAMPLES[name].values()
    workload = load_workload(
        write_files(tmp_path, {"usage": content, "usage.gz": gzip.compress(content)})
    )
    assert len(workload) == len(CALLS)
    assert workload.source.skipped == {"copies of another file": 1}


@pytest.mark.parametrize("name", ["csv", "export", "claude_code", "mooncake"])
def test_utf16_file_is_read_in_a_directory(tmp_path, name):
    files = {path: content.decode().encode("utf-16") for path, content in SAMPLES[name].items()}
    assert len(load_workload(write_files(tmp_path, files))) == len(CALLS)


def test_every_sheet_with_requests_is_read(tmp_path):
    header = ["time", "prompt_tokens", "output_tokens"]
    sheets = {
        "Summary": [header[1:], [2400, 6]],
        "March": [header, [0, 700, 1], [5, 800, 2]],
        "April": [header, [9, 900, 3]],
    }
    workload = load_workload(
        write_files(tmp_path, {"usage.xlsx": write_workbook(sheets)}) / "usage.xlsx"
    )
    assert workload.requests.prompt_tokens.tolist() == [700, 800, 900]
    assert workload.source.skipped == {"sheets without requests": 1}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("other.csv", b"when,prompt_tokens,output_tokens\n5,900,1\n"),
        ("other.csv", "time,prompt_tokens,output_tokens\n5,900,1\n".encode("utf-16-le")),
        ("other.jsonl", b'{"when": 5, "input_tok": 900, "output_tok": 1}\n'),
        ("other.xlsx", write_workbook({"Usage": [["time"]]})[:-100]),
        ("other.parquet", b"PAR1 truncated"),
    ],
)
def test_unreadable_usage_file_in_a_directory_is_an_error(tmp_path, name, content):
    with pytest.raises(InputError, match=name):
        load_workload(write_files(tmp_path, SAMPLES["csv"] | {name: content}))


@pytest.mark.parametrize(
    "fields", ['"type": "GENERATION", "sessionId": "s"', '"type": "llm", "payload": {}']
)
def test_table_with_generic_field_names_is_not_taken_for_an_agent_log(tmp_path, fields):
    row = f'{{{fields}, "timestamp": 5, "prompt_tokens": 900, "output_tokens": 1}}\n'
    assert load_workload(
        write_files(tmp_path, {"t": row.encode()})
    ).requests.prompt_tokens.tolist() == [900]


@pytest.mark.parametrize("indent", [b"", b"\n"])
def test_json_nesting_limit_ignores_brackets_in_strings(tmp_path, indent):
    def write_trace(value):
        record = TRACE.splitlines()[0].replace(b"{", b"{" + indent + b'"extra": ' + value + b",")
        return write_files(tmp_path, {"t": record}) / "t"

    assert len(load_workload(write_trace(b'"' + b"[" * 600 + b'"'))) == 1
    assert len(load_workload(write_trace(b'[{"a":' * 249 + b"[]" + b"}]" * 249))) == 1
    with pytest.raises(InputError, match="nested too deeply"):
        load_workload(write_trace(b'[{"a":' * 250 + b"0" + b"}]" * 250))


@pytest.mark.parametrize("name", ["claude_code", "codex"])
def test_agent_log_is_subject_to_the_nesting_limit(tmp_path, name):
    (content,) = SAMPLES[name].values()
    with pytest.raises(InputError, match="nested too deeply"):
        load_workload(
            write_files(tmp_path, {"t": content + b'{"a": ' + b"[" * 600 + b"]" * 600 + b"}\n"})
        )


def test_multiline_usage_in_a_transcript_is_validated(tmp_path):
    content = SAMPLES["claude_code"]["s.jsonl"].replace(b'"output_tokens"', b'\n"video_tokens"')
    with pytest.raises(InputError, match="video_tokens is 40"):
        load_workload(write_files(tmp_path, {"t": content}))


def test_usage_logs_mix_and_traces_do_not(tmp_path):
    write_files(tmp_path, SAMPLES["claude_code"] | SAMPLES["codex"] | SAMPLES["export"])
    assert len(load_workload(tmp_path)) == 3 * len(CALLS)
    write_files(tmp_path, SAMPLES["weka"])
    with pytest.raises(InputError, match=r"t\.json \(WEKA trace\) .* cannot be simulated together"):
        load_workload(tmp_path)


@pytest.mark.parametrize("name", ["claude_code", "codex", "export"])
def test_truncated_last_line_of_a_log_is_skipped(tmp_path, name):
    files = {file: content + content[:40] for file, content in SAMPLES[name].items()}
    workload = load_workload(write_files(tmp_path, files))
    assert len(workload) == len(CALLS)
    assert workload.source.skipped == {"half-written last line": 1}


@pytest.mark.parametrize(
    ("name", "table", "key", "value"),
    [
        ("mooncake", "log", "ttl", "1h"),
        ("mooncake", "trace", "start_every", "1h"),
        ("weka", "trace", "block_tokens", 64),
        ("csv", "trace", "block_tokens", 512),
        ("claude_code", "log", "columns", {"time": "at"}),
    ],
)
def test_setting_for_another_format_is_rejected(tmp_path, name, table, key, value):
    with pytest.raises(InputError, match=rf"{table}\.{key}: this does not apply"):
        load_workload(write_files(tmp_path, SAMPLES[name]), **{table: {key: value}})


@pytest.mark.parametrize("compression", [*COMPRESSORS][1:])
def test_truncated_archive_is_rejected(tmp_path, compression):
    with pytest.raises(InputError, match="cannot be decompressed"):
        load_workload(write_files(tmp_path, {"t": COMPRESSORS[compression](TRACE * 50)[:-20]}))


def test_empty_directory_and_pipe_are_rejected(tmp_path):
    with pytest.raises(InputError, match="no trace or log"):
        load_workload(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match="not a regular file"):
        load_workload(tmp_path / "pipe")


@pytest.mark.parametrize("name", SAMPLES)
def test_every_reader_enforces_the_request_limit(tmp_path, name):
    with (
        limits.override_limits(limits.Limits(requests=2)),
        pytest.raises(InputError, match="limit of 2"),
    ):
        load_workload(write_files(tmp_path, SAMPLES[name]))


MEMORY_LIMITED_SCRIPT = """
import resource, sys
from pathlib import Path
from sim.errors import InputError
import sim.readers.request_table.reader, sim.readers.traces.mooncake
import sim.jit.compiler
from sim.readers import read_workload
from sim.scenario.scenario import Scenario

in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + 300 * 2**20,) * 2)
for path in sys.argv[1:]:
    try:
        read_workload([Path(path)], Scenario())
    except InputError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="caps memory as Linux does")
def test_oversized_input_is_rejected_within_a_memory_limit(tmp_path):
    def build_archive(start, megabyte, gigabytes):
        return gzip.compress(start) + gzip.compress(megabyte) * 1024 * gigabytes

    deep = b"[" * 10**5 + b"]" * 10**5
    refusals = {
        build_archive(TRACE + b'{"a": "', b"x" * 2**20, 1): "line bytes",
        build_archive(SAMPLES["csv"]["t.csv"], b"9" * 2**20, 1): "line bytes",
        build_archive(TRACE, b" " * (2**20 - 1) + b"\n", 17): "unpacked bytes",
        build_archive(SAMPLES["csv"]["t.csv"], b"\n" * 2**20, 17): "lines is past",
        build_archive(
            b'[{"hash_ids": [1]}', b" " * (2**20 - 1) + b"\n", 2
        ): "bytes is past the limit",
        TRACE + b'{"hash_ids": ' + deep + b"}": "line 4: the JSON is nested too deeply",
    }
    write_files(tmp_path, {str(index): content for index, content in enumerate(refusals)})
    paths = [tmp_path / str(index) for index in range(len(refusals))]
    run = subprocess.run(
        [sys.executable, "-c", MEMORY_LIMITED_SCRIPT, *paths], capture_output=True, text=True
    )
    assert run.stderr == ""
    for message, expected in zip(run.stdout.splitlines(), refusals.values(), strict=True):
        assert expected in message
