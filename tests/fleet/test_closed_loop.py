"""Closed-loop sends from the kernel's heap against those from SimPy, which a user's router uses."""

import json

import numpy as np
import pytest

import sim
from sim.simulation.serve import serve_case
from tests.fleet.scenarios import ROUND_NUMBER_FLEET, serve_traffic

FLEET = ROUND_NUMBER_FLEET | {"stagger": False}
USER_ROUTER = {"router": lambda context: 0}


def assert_equal_outcomes(kernel, simpy):
    sent_s = kernel.sent_s[kernel.sent_s > 0]
    assert len(np.unique(sent_s)) < 0.8 * len(sent_s)  # Many send times are tied.
    for column in ("sent_s", "queue_s", "first_token_s", "finish_s"):
        np.testing.assert_array_equal(getattr(kernel, column), getattr(simpy, column))
    np.testing.assert_array_equal(kernel.usage.read_tokens, simpy.usage.read_tokens)


@pytest.mark.parametrize("events", [[], [{"at": 30, "kind": "restart", "down": 5}]])
@pytest.mark.parametrize("settings", [{}, {"answer_cache": {"intents": 20, "lookup_delay": 0}}])
def test_sessions_with_tied_send_times(events, settings):
    traffic = {
        "arrivals": {"clients": 12},
        "turns": 3,
        "pause": 1,
        "message_tokens": {"uniform": [100, 900]},
        "output_tokens": 4,
    }
    fleet = FLEET | {"events": events}
    assert_equal_outcomes(
        serve_traffic(traffic, fleet, duration=60, **settings).outcome,
        serve_traffic(traffic, fleet | USER_ROUTER, duration=60, **settings).outcome,
    )


def test_trace_clients_with_tied_send_times(tmp_path):
    lengths = np.random.default_rng(0).integers(100, 500, 100).tolist()
    rows = (
        {"timestamp": row, "input_length": tokens, "output_length": 3, "hash_ids": [row % 30]}
        for row, tokens in enumerate(lengths)
    )
    (path := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, rows)))
    kernel, simpy = (
        serve_case(sim.load(path, {"fleet": fleet, "trace": {"clients": 12}})).outcome
        for fleet in (FLEET, FLEET | USER_ROUTER)
    )
    assert_equal_outcomes(kernel, simpy)
