"""With NUMBA_DISABLE_JIT=1, kernels run on NumPy's scalars, which do not widen to 64 bits."""

import json
import os
import subprocess
import sys

import pytest

import sim

TRAFFIC = {
    "parts": {"system": {"tokens": 2000, "variants": 2}},
    "traffic": {
        "chat": {
            "arrivals": {"at": [0, 10, 20, 400]},
            "prompt": ["system"],
            "turns": 3,
            "pause": 200,
            "message_tokens": 500,
            "output_tokens": 5,
        }
    },
}
SCRIPT = "import json, sys, sim; print(sim.run(json.loads(sys.argv[1])).request_table().to_csv())"


@pytest.mark.parametrize(
    "target",
    [{"provider": {"model": "claude-haiku-4-5"}}, {"fleet": {"replicas": 2, "pool_tokens": 8000}}],
    ids=["provider", "fleet"],
)
def test_interpreted_kernels_give_the_compiled_result(target):
    command = [sys.executable, "-c", SCRIPT, json.dumps(TRAFFIC | target)]
    environment = os.environ | {"NUMBA_DISABLE_JIT": "1"}
    table = subprocess.check_output(command, env=environment, text=True)
    assert table.split() == sim.run(TRAFFIC | target).request_table().to_csv().split()
