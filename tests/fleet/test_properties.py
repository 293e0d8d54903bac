"""Random traffic on small pools: the kernel against the reference, and its invariants."""

from math import inf
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings

from sim.fleet import simulator
from sim.fleet.cluster import Cluster
from sim.fleet.records import NONE
from sim.fleet.routers import ROUTERS
from tests.fleet import reference
from tests.fleet.random_traffic import (
    BASE_US,
    SEEDS,
    TOKEN_US,
    assert_outcome_equals,
    generate_fleet,
    generate_requests,
    simulate_requests,
)


@settings(max_examples=150)
@given(SEEDS)
def test_replica_matches_reference_for_each_request(seed):
    rng = np.random.default_rng(seed)
    requests = generate_requests(rng)
    fleet_settings = generate_fleet(rng, requests)
    outcome = simulate_requests(requests, fleet_settings)

    expected = reference.ReferenceReplica(
        fleet_settings["pool_tokens"] // fleet_settings["block_tokens"],
        *(
            fleet_settings[key]
            for key in ("block_tokens", "batch_tokens", "max_running", "chunk_tokens")
        ),
        ttl_us=fleet_settings["ttl"] * 1e6 if fleet_settings["ttl"] else inf,
        overlap=fleet_settings["overlap"],
    ).simulate(requests, BASE_US, TOKEN_US)
    assert_outcome_equals(outcome, expected)


def simulate_with_state(requests, fleet_settings):
    with patch.object(simulator, "Cluster", wraps=simulator.Cluster) as cluster:
        return simulate_requests(requests, fleet_settings), cluster.call_args.args[0]


def list_nodes(links, anchor):
    index = links["next"][anchor]
    while index != anchor:
        yield index
        index = links["next"][index]


def list_cached_ranges(state, pool):
    buckets = pool["first_bucket"] + np.arange(pool["bucket_mask"] + 1)
    return [index for bucket in buckets for index in list_nodes(state.bucket_links, bucket)]


def assert_prefix_invariant(state):
    """Each unexpired attention block's predecessor is unexpired in the same pool."""
    cutoff_ns = state.simulation["now_ns"][0] - state.pools["ttl_ns"][0]
    prefix_keys = []
    for request in state.requests[state.requests["send_count"] > 0]:
        segment_id, keys = request["segment"], []
        end_block = request["max_tokens"] // state.config["block_tokens"][0]
        while segment_id != NONE:
            segment = state.segments[segment_id]
            blocks = np.arange(segment["first_block"], end_block)
            keys = [*(request["key_offset"] + segment["key_offset"] + blocks), *keys]
            segment_id, end_block = segment["parent"], min(end_block, segment["first_block"])
        prefix_keys.append(keys)
    for pool in state.pools:
        ranges = state.ranges[list_cached_ranges(state, pool)]
        ranges = ranges[ranges["released_ns"] > cutoff_ns][["key", "num_blocks"]].tolist()
        cached_keys = {key + offset for key, count in ranges for offset in range(count)}
        for keys in prefix_keys:
            is_cached = [key in cached_keys for key in keys]
            assert is_cached == sorted(is_cached, reverse=True)


class InvariantCheckingCluster(Cluster):
    def report_progress(self):  # Called at every second gauge sample.
        assert_prefix_invariant(self.state)


def add_random_features(rng, fleet_settings):
    """Add what the reference lacks: hybrids, drafters, routers, a tier and events."""
    events = [
        {"at": 0.004, "kind": "restart", "down": 0.001},
        {"at": 0.007, "kind": "deploy"},
        {"at": 0.011, "kind": "lose"},
        {"at": 0.03, "kind": "restart", "replica": 0},
    ]
    draft_tokens = int(rng.choice([0, 2]))
    tier_tokens = (
        int(fleet_settings["pool_tokens"] * rng.choice([0.1, 1, 3]))
        + fleet_settings["block_tokens"]
    )
    return fleet_settings | {
        "replicas": int(rng.integers(2, 4)),
        "router": str(rng.choice(ROUTERS)),
        "state_groups": int(rng.choice([0, 1, 3])),
        "snapshots": str(rng.choice(["sparse", "dense"])),
        "draft_tokens": draft_tokens,
        "draft_acceptance": 0.6 if draft_tokens and rng.random() < 0.5 else None,
        "drop_last_block": bool(rng.random() < 0.3),
        "tier": {"tokens": tier_tokens} if rng.random() < 0.5 else None,
        "events": [event for event in events if rng.random() < 0.3],
    }


@settings(max_examples=150)
@given(SEEDS)
def test_blocks_and_tokens_are_conserved(seed):
    rng = np.random.default_rng(seed)
    requests = generate_requests(rng)
    fleet_settings = add_random_features(rng, generate_fleet(rng, requests, spare_blocks=14))
    outcome, state = simulate_with_state(requests, fleet_settings)
    for pool in state.pools:
        free_queue = list(list_nodes(state.eviction_state.links, len(state.ranges) + pool["index"]))
        candidates = state.ranges[free_queue]
        free_blocks = pool["num_unhashed_blocks"] + candidates["num_blocks"].sum()
        assert free_blocks == pool["num_free_blocks"] == pool["num_blocks"]
        assert not candidates["ref_count"].any()
        assert sorted(list_cached_ranges(state, pool)) == sorted(free_queue)

    usage, is_unpreempted = outcome.usage, outcome.preemptions == 0
    input_tokens = usage.prompt_tokens + usage.output_tokens - 1
    if not fleet_settings["draft_tokens"]:
        assert (usage.read_tokens + outcome.computed_tokens == input_tokens)[is_unpreempted].all()
    assert (usage.read_tokens + outcome.missed_tokens < usage.prompt_tokens).all()
    assert (usage.uncached_tokens >= 0).all()
    assert (outcome.sent_s + outcome.queue_s < outcome.first_token_s).all()


@settings(max_examples=40)
@given(SEEDS)
def test_cached_blocks_form_prefixes_throughout_a_run(seed):
    rng = np.random.default_rng(seed)
    requests = generate_requests(rng)
    fleet_settings = add_random_features(rng, generate_fleet(rng, requests, spare_blocks=14))
    with patch.object(simulator, "Cluster", InvariantCheckingCluster):
        simulate_requests(requests, fleet_settings)


@pytest.mark.parametrize("router", ROUTERS)
def test_same_seed_gives_same_times(router):
    rng = np.random.default_rng(5)
    requests = generate_requests(rng)
    fleet_settings = generate_fleet(rng, requests) | {"replicas": 3, "router": router}
    assert (
        simulate_requests(requests, fleet_settings).finish_s.tobytes()
        == simulate_requests(requests, fleet_settings).finish_s.tobytes()
    )


@settings(max_examples=60)
@given(SEEDS)
def test_lfu_keeps_the_prefix_invariant(seed):
    rng = np.random.default_rng(seed)
    requests = generate_requests(rng)
    fleet_settings = add_random_features(rng, generate_fleet(rng, requests, spare_blocks=2))
    with patch.object(simulator, "Cluster", InvariantCheckingCluster):
        simulate_requests(requests, fleet_settings | {"eviction": "lfu", "state_groups": 0})
