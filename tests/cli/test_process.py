"""What only a real process shows: signals, pipes, terminals, imports and a read-only install."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

import sim

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and terminals")

# The command line around a study of the test's own.
WITH_STUDY = """
import sys, time, types
from pathlib import Path
from sim import files, progress
from sim.cli import main, status

def run(*inputs, settings, by):
{body}
sys.modules["sim.studies.run"] = types.SimpleNamespace(run=run)
{before}
sys.exit(main())
"""
ENDLESS_KERNEL = """
    import numba
    @numba.njit("f8(f8)", nogil=True)
    def spin(x):
        while x > 0:
            x = x * 0.5 + 1
        return x
    with files.write_atomically(Path("out.csv")) as scratch:
        scratch.write_text("half")
        print("started", flush=True)
        spin(1.0)
"""
SLOW_WRITE = """
    with files.write_atomically(Path("out.csv")) as scratch:
        scratch.write_text("half")
        print("started", flush=True)
        time.sleep(600)
"""
LONG_RUN = """
    for task in (progress.COMPILING, progress.COMPILING, "Simulating [red]"):
        progress.report(task, 0.5)
    input()
    return types.SimpleNamespace(to_dict=dict)
"""


def start_process(body, directory, before="", **streams):
    program = WITH_STUDY.format(body=body, before=before)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(
        [sys.executable, "-c", program, "run", "--json"],
        cwd=directory,
        env=os.environ | {"TERM": "xterm"},
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # CI may ignore it.
        **pipes | streams,
    )


@pytest.mark.parametrize("body", [ENDLESS_KERNEL, SLOW_WRITE], ids=["in a kernel", "in Python"])
def test_ctrl_c_stops_the_command_and_keeps_the_old_file(tmp_path, body):
    (tmp_path / "out.csv").write_text("old")
    with start_process(body, tmp_path) as command:
        try:
            assert command.stdout.readline() == "started\n"
            with suppress(subprocess.TimeoutExpired):
                command.wait(0.2)  # Lets it get into the kernel.
            command.send_signal(signal.SIGINT)
            assert command.communicate(timeout=60) == ("", "cachecast: interrupted.\n")
        finally:
            command.kill()
    assert command.returncode == 130
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"out.csv": "old"}


def test_a_log_gets_progress_as_lines_and_the_compile_notice_once(tmp_path):
    command = start_process(LONG_RUN, tmp_path, "status.LINE_EVERY_S = 0")
    out, err = command.communicate("\n")
    assert json.loads(out) == {}
    assert err == "Compiling kernels (only the first time)\nSimulating [red]: 50%\n"


def test_a_terminal_gets_a_bar_that_moves_while_the_study_is_busy(tmp_path):
    screen, terminal = os.openpty()
    command = start_process(LONG_RUN, tmp_path, "status.QUIET_S = 0", stderr=terminal)
    os.close(terminal)
    shown = b""
    while b"50%" not in shown:
        shown += os.read(screen, 4096)
    assert b"Simulating [red]" in shown
    assert json.loads(command.communicate("\n")[0]) == {}
    os.close(screen)


@pytest.mark.parametrize("line", ["--help", "init"])
def test_a_closed_pipe_is_no_error_to_report(line):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "sim", *line.split()]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert (done.stderr, done.returncode) == ("", 141)


@pytest.mark.parametrize(
    ("line", "unneeded"),
    [
        ("--help", {"numpy", "pydantic"}),
        ("run t.csv", {"pandas", "scipy.stats", "scipy.optimize", "plotly", "streamlit", "jinja2"}),
    ],
)
def test_a_command_loads_only_what_it_needs(tmp_path, line, unneeded):
    (tmp_path / "t.csv").write_text("time,session,prompt_tokens,output_tokens\n0,a,2000,1\n")
    command = [sys.executable, "-X", "importtime", "-m", "sim", *line.split()]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    loaded = {row.rpartition("|")[2].strip() for row in done.stderr.splitlines()}
    assert "argparse" in loaded
    assert loaded.isdisjoint(unneeded)


def test_an_install_with_nowhere_to_keep_kernels_still_compiles_them(tmp_path):
    """Permissions do not bind root, so files stand where each directory would have to be made."""
    package = tmp_path / "sim"
    shutil.copytree(
        Path(sim.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__")
    )
    for marker in [*package.rglob("__init__.py")]:
        marker.with_name("__pycache__").touch()
    (tmp_path / "home").touch()
    program = (
        "import numpy, sim.workload.prefix_tree as f; a = numpy.array([-1, 0, 5, 9], 'i4'); "
        "tree = f.PrefixTree(a[:2], a[1:3], a[2:]); "
        "print(f.__file__, tree.find_owner_segment(a[1:2] + 1, a[2:3]))"
    )
    env = {"HOME": str(tmp_path / "home")}
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert (done.stdout, done.stderr) == (f"{package}/workload/prefix_tree.py [0]\n", "")
    assert not [*tmp_path.rglob("*.nbi")]
