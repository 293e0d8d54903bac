"""A cached kernel is recompiled after an edit to anything that it depends on."""

import os
import subprocess
import sys

SOURCES = {
    "constants/factor.py": "FACTOR = 2\n",
    "callee/scaling.py": (
        "from constants.factor import FACTOR\n"
        "from sim.jit import inlined\n"
        "@inlined\n"
        "def scale_value(value): return value * FACTOR\n"
    ),
    "main.py": (
        "import sys\n"
        "from callee.scaling import scale_value\n"
        "from sim.jit import kernel\n"
        "@kernel\n"
        "def compute_value(value): return scale_value(value)\n"
        "print(compute_value(10), int('numba' not in sys.modules))\n"
    ),
}


def run_script(directory):
    """Return the printed integers. The last is 1 if the script never imported Numba."""
    environment = os.environ | {"NUMBA_CACHE_DIR": str(directory), "NUMBA_DISABLE_JIT": "0"}
    command = [sys.executable, "-B", directory / "main.py"]
    return [*map(int, subprocess.check_output(command, env=environment).split())]


def test_edit_in_another_directory_invalidates_the_cache(tmp_path):
    def write_source(name, text):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)

    for name, text in SOURCES.items():
        write_source(name, text)
    assert run_script(tmp_path) == [20, 0]
    assert run_script(tmp_path) == [20, 1]
    write_source("constants/factor.py", "FACTOR = 3\n")
    assert run_script(tmp_path) == [30, 0]
    write_source("callee/scaling.py", SOURCES["callee/scaling.py"].replace("*", "+"))
    assert run_script(tmp_path) == [13, 0]


def test_each_component_module_has_its_own_cache_entry(tmp_path):
    component = "from sim.jit import inlined\n@inlined\ndef scale_value(value): return value * {}\n"
    (tmp_path / "main.py").write_text(
        "import collections, sim, sys\n"
        "sim.__path__.append(sys.path[0])\n"
        "from sim import first, second\n"
        "from sim.jit import bind_kernel, kernel\n"
        "@kernel\n"
        "def compute_value(state): return state.module.scale_value(state.value)\n"
        "State = collections.namedtuple('State', 'module value')\n"
        "for module in first, second: print(bind_kernel(compute_value, State(module, 10))())\n"
        "print(int('numba' not in sys.modules))\n"
    )
    (tmp_path / "first.py").write_text(component.format(2))
    (tmp_path / "second.py").write_text(component.format(3))
    assert run_script(tmp_path) == [20, 30, 0]
    assert run_script(tmp_path) == [20, 30, 1]
    (tmp_path / "second.py").write_text(component.format(4))
    assert run_script(tmp_path) == [20, 40, 0]


def test_cached_kernels_return_arrays_and_raise_without_numba(tmp_path):
    (tmp_path / "main.py").write_text(
        "import sys\n"
        "import numpy as np\n"
        "from sim.jit import kernel\n"
        "@kernel\n"
        "def square_values(values):\n"
        "    if len(values) == 0: raise ValueError(7)\n"
        "    return values * values\n"
        "values = np.arange(6)\n"
        # Equal item sizes, so only the signature tells these apart.
        "for given in values, values[::2], values + 0.5: print(int(square_values(given).sum()))\n"
        "try: square_values(values[:0])\n"
        "except ValueError as error: print(error)\n"
        "print(int('numba' not in sys.modules))\n"
    )
    assert run_script(tmp_path) == [55, 20, 71, 7, 0]
    assert run_script(tmp_path) == [55, 20, 71, 7, 1]
    for path in tmp_path.glob("*.pickle"):
        path.write_bytes(path.read_bytes()[:1000])
    assert run_script(tmp_path) == [55, 20, 71, 7, 0]


def test_code_imported_before_an_edit_is_not_cached_as_the_new_source(tmp_path):
    (tmp_path / "scaling.py").write_text(
        "from sim.jit import kernel\n@kernel\ndef scale_value(value): return value * 2\n"
    )
    (tmp_path / "main.py").write_text(
        "import pathlib, scaling\n"
        "path = pathlib.Path(scaling.__file__)\n"
        "path.write_text(path.read_text().replace('2', '3'))\n"
        "print(scaling.scale_value(10))\n"
    )
    assert run_script(tmp_path) == [20]
    assert run_script(tmp_path) == [30]


def test_numba_can_be_imported_after_a_cached_kernel_is_linked(tmp_path):
    (tmp_path / "main.py").write_text(
        "import sys\n"
        "import numpy as np\n"
        "from sim.jit import kernel\n"
        "@kernel\n"
        "def square_values(values): return values * values\n"
        "squares = square_values(np.arange(4))\n"
        "is_cached = int('numba' not in sys.modules)\n"
        "import numba\n"
        "doubled = numba.njit(lambda values: 2 * values)(squares)\n"
        "print(doubled.sum(), square_values(doubled).sum(), is_cached)\n"
    )
    assert run_script(tmp_path) == [28, 392, 0]
    assert run_script(tmp_path) == [28, 392, 1]
