"""SGLang, TensorRT-LLM and sliding windows on random traffic: references and invariants."""

from math import ceil

import numpy as np
import pytest
from hypothesis import given, settings

from sim.fleet.routers import ROUTERS
from tests.fleet.random_traffic import (
    BASE_US,
    SEEDS,
    TOKEN_US,
    assert_outcome_equals,
    generate_fleet,
    generate_requests,
    simulate_requests,
)
from tests.fleet.reference_sglang import ReferenceSglang
from tests.fleet.reference_window import ReferenceWindowReplica
from tests.fleet.test_properties import list_cached_ranges, simulate_with_state

LIMIT_KEYS = ("block_tokens", "batch_tokens", "max_running", "chunk_tokens")


def generate_serial_requests(rng):
    return [r | {"arrival_us": 10**6 * index} for index, r in enumerate(generate_requests(rng))]


def generate_sglang_fleet(rng, requests):
    fleet = generate_fleet(rng, requests, spare_blocks=6)
    return fleet | {
        "engine": "sglang",
        "batch_tokens": max(fleet["batch_tokens"], fleet["block_tokens"]),
        "max_running": int(rng.choice([3, 100, 100])),
        "chunk_tokens": 0,
        "ttl": None,
        "eviction": str(rng.choice(["lru", "lfu"])),
        "ignore_eos": bool(rng.random() < 0.25),
        "max_new_tokens": [None, 20, 60][rng.integers(3)],
        "sglang": {
            "schedule_policy": str(rng.choice(["fcfs", "lpm"])),
            "schedule_conservativeness": float(rng.choice([0.01, 0.3, 1, 2])),
            "enable_mixed_chunk": bool(rng.random() < 0.4),
        },
    }


def generate_window_fleet(rng, requests):
    fleet, groups = generate_fleet(rng, requests, spare_blocks=2), int(rng.choice([1, 3]))
    return fleet | {
        "pool_tokens": fleet["pool_tokens"] * (1 + groups),
        "window_groups": groups,
        "window_tokens": int(rng.choice([1, 5, 16, 80])),
        "snapshots": str(rng.choice(["sparse", "dense"])),
    }


def generate_trtllm_fleet(rng, requests):
    policy = str(rng.choice(["guaranteed_no_evict", "max_utilization"]))
    return generate_fleet(rng, requests, spare_blocks=2) | {
        "engine": "trtllm",
        "chunk_tokens": 0,
        "max_new_tokens": [None, 60][rng.integers(2)],
        "trtllm": {"capacity_scheduler_policy": policy},
    }


@settings(max_examples=80)
@given(SEEDS)
def test_sglang_matches_reference_for_each_request(seed):
    rng = np.random.default_rng(seed)
    requests = generate_requests(rng)
    fleet = generate_sglang_fleet(rng, requests)
    expected = ReferenceSglang(requests, fleet).simulate(BASE_US, TOKEN_US)
    assert_outcome_equals(simulate_requests(requests, fleet), expected)


@settings(max_examples=60)
@given(SEEDS)
def test_sliding_windows_match_reference_for_each_request(seed):
    rng = np.random.default_rng(seed)
    requests = generate_requests(rng)
    fleet = generate_window_fleet(rng, requests) | {"ttl": None}
    fleet["pool_tokens"] = min(fleet["pool_tokens"], 1600 * fleet["block_tokens"])
    expected = ReferenceWindowReplica(
        fleet["window_groups"],
        fleet["window_tokens"],
        fleet["snapshots"] == "dense",
        fleet["pool_tokens"] // fleet["block_tokens"],
        *(fleet[key] for key in LIMIT_KEYS),
        overlap=fleet["overlap"],
    ).simulate(requests, BASE_US, TOKEN_US)
    assert_outcome_equals(simulate_requests(requests, fleet), expected)


@settings(max_examples=100)
@given(SEEDS)
def test_guaranteed_no_evict_never_preempts(seed):
    rng = np.random.default_rng(seed)
    requests = generate_requests(rng)
    fleet = generate_trtllm_fleet(rng, requests) | {"trtllm": {}}
    assert not simulate_requests(requests, fleet).preemptions.any()


@settings(max_examples=60)
@given(SEEDS)
def test_trtllm_hits_like_vllm_when_requests_are_serial(seed):
    rng = np.random.default_rng(seed)
    requests = generate_serial_requests(rng)
    fleet = generate_trtllm_fleet(rng, requests)
    trtllm, vllm = (simulate_requests(requests, fleet | {"engine": e}) for e in ("trtllm", "vllm"))
    assert trtllm.usage.read_tokens.tolist() == vllm.usage.read_tokens.tolist()


@pytest.mark.parametrize("generate", [generate_fleet, generate_sglang_fleet])
@settings(max_examples=40)
@given(seed=SEEDS)
def test_serial_requests_hit_tier_like_pool_of_equal_size(generate, seed):
    rng = np.random.default_rng(seed)
    requests = generate_serial_requests(rng)
    fleet = generate(rng, requests) | {"ttl": None, "max_new_tokens": None}
    tiered = simulate_requests(requests, fleet | {"tier": {"tokens": 10**5}})
    large = simulate_requests(requests, fleet | {"pool_tokens": 10**5})
    assert tiered.usage.read_tokens.tolist() == large.usage.read_tokens.tolist()
    assert not large.missed_tokens[large.miss_reason != 0].any()


@pytest.mark.parametrize(
    "generate", [generate_sglang_fleet, generate_window_fleet, generate_trtllm_fleet]
)
@settings(max_examples=120)
@given(seed=SEEDS)
def test_blocks_are_conserved_with_ranks_drafts_tiers_and_events(generate, seed):
    rng = np.random.default_rng(seed)
    requests = generate_requests(rng)
    fleet = generate(rng, requests)
    events = [{"at": 0.004, "kind": "restart", "down": 0.001}, {"at": 0.007, "kind": "deploy"}]
    tier_blocks = ceil(fleet["pool_tokens"] / fleet["block_tokens"] * rng.choice([0.1, 3]))
    fleet |= {
        "model": str(rng.choice(["qwen3-8b", "qwen3-30b-a3b"])),  # The second synchronizes ranks.
        "replicas": int(rng.integers(1, 3)),
        "data_parallel": int(rng.integers(1, 3)),
        "router": str(rng.choice(ROUTERS)),
        "ttl": [None, 0.002][rng.integers(2)],
        "tier": [None, {"tokens": 2 * tier_blocks * fleet["block_tokens"]}][rng.integers(2)],
        "events": [event for event in events if rng.random() < 0.3],
    }
    if rng.random() < 0.4:
        fleet |= {"draft_tokens": 2, "draft_acceptance": 0.7}
    if fleet.get("engine") == "sglang":
        fleet |= {"state_groups": int(rng.integers(2)), "eviction": "lru"}
    outcome, state = simulate_with_state(requests, fleet)
    for pool in state.pools:
        cached = state.ranges[list_cached_ranges(state, pool)]
        cached_blocks = cached["num_blocks"].sum()
        assert not cached["ref_count"].any()
        assert pool["num_unhashed_blocks"] >= 0
        assert pool["num_unhashed_blocks"] + cached_blocks == pool["num_blocks"]
        assert pool["num_free_blocks"] == pool["num_blocks"]
    assert (outcome.usage.read_tokens + outcome.missed_tokens < outcome.usage.prompt_tokens).all()
    assert (outcome.sent_s + outcome.queue_s < outcome.first_token_s).all()
    assert outcome.totals.peak_pool_use.max() <= 1
