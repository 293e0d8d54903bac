"""Separate prefill and decode pools: a reference implementation, limits and conservation."""

from math import inf

import numpy as np
import pytest
from hypothesis import given

import sim
from benchmarks.accuracy import closed_loop, disaggregated
from sim.catalog.replica import resolve_replica
from sim.errors import InputError
from sim.fleet import simulator
from sim.fleet.disaggregation.cluster import DisaggregatedCluster
from sim.fleet.routers import ROUTERS
from sim.scenario.fleet import Fleet
from tests.fleet import reference_disaggregation as reference
from tests.fleet.random_traffic import (
    BASE_US,
    SEEDS,
    TOKEN_US,
    assert_outcome_equals,
    generate_fleet,
    generate_requests,
    simulate_requests,
)
from tests.fleet.scenarios import get_read_tokens, get_ttfts_s, make_traffic, serve_traffic

ENGINES = ("vllm", "sglang", "trtllm")
TOKEN_BYTES = 131_072  # llama-3.1-8b: 32 layers × 8 heads × 128 × 2 values of 2 bytes.
POOLS = {"prefill": {}, "decode": {}}
FREE_TRANSFER = {"kv_transfer": {"bandwidth": "1e15GB/s", "latency": 0}}


def build_link(tokens_per_s, latency_s=0):
    return {"kv_transfer": {"bandwidth": f"{tokens_per_s * TOKEN_BYTES}B/s", "latency": latency_s}}


@given(SEEDS)
def test_vllm_pools_equal_the_reference(seed):
    rng = np.random.default_rng(seed)
    requests = generate_requests(rng)
    settings = generate_fleet(rng, requests)
    block_tokens, token_us, latency_us = settings["block_tokens"], int(rng.choice([1, 50])), 7
    link = build_link(1_000_000 / token_us, latency_us / 1e6)
    outcome = simulate_requests(requests, settings | POOLS | link)

    prefill, decode = (
        replica_type(
            settings["pool_tokens"] // block_tokens,
            *(settings[k] for k in ("block_tokens", "batch_tokens", "max_running", "chunk_tokens")),
            ttl_us=settings["ttl"] * 1e6 if settings["ttl"] else inf,
            overlap=settings["overlap"],
        )
        for replica_type in (reference.PrefillReplica, reference.SteppedReplica)
    )
    expected = reference.simulate_pools(
        requests, prefill, decode, BASE_US, TOKEN_US, block_tokens * token_us, latency_us
    )
    assert_outcome_equals(outcome, expected)


class BlockCheckingCluster(DisaggregatedCluster):
    def step(self):
        super().step()
        for state in self.pool_states:
            pools = state.pools
            assert (pools["num_unhashed_blocks"] >= 0).all()
            assert (pools["num_unhashed_blocks"] <= pools["num_free_blocks"]).all()
            assert (pools["num_free_blocks"] <= pools["num_blocks"]).all()

    def collect_transfers(self, row_count):
        for state in self.pool_states:
            assert (state.pools["num_free_blocks"] == state.pools["num_blocks"]).all()
            for field in ("num_held", "num_incoming", "active_tokens", "queued_tokens"):
                assert not state.replicas[field].any()
        return super().collect_transfers(row_count)


@pytest.mark.parametrize(
    "variant",
    [
        *({"engine": engine} for engine in ENGINES),
        {"state_groups": 2},
        {"window_groups": 2, "window_tokens": 9},
    ],
    ids=[*ENGINES, "hybrid", "window"],
)
@given(seed=SEEDS)
def test_every_request_finishes_and_all_blocks_return(variant, seed):
    rng = np.random.default_rng(seed)
    requests = generate_requests(rng)
    settings = generate_fleet(rng, requests, spare_blocks=12) | variant
    settings |= {"batch_tokens": max(settings["batch_tokens"], 8), "chunk_tokens": 0}
    settings["pool_tokens"] *= 3 if "window_groups" in variant else 1
    for role in POOLS:
        settings[role] = {"replicas": int(rng.integers(1, 4)), "router": str(rng.choice(ROUTERS))}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(simulator, "DisaggregatedCluster", BlockCheckingCluster)
        outcome = simulate_requests(requests, settings | build_link(rng.choice([1e4, 1e9])))
    assert (outcome.sent_s + outcome.queue_s <= outcome.first_token_s + 1e-12).all()


@pytest.mark.parametrize("engine", ENGINES)
def test_a_free_transfer_gives_the_latency_of_a_lone_request(engine):
    scenario = {"traffic": {"a": make_traffic(0, message_tokens=20_000, output_tokens=300)}}
    aggregated, disaggregated = (
        sim.run(scenario | {"fleet": {"engine": engine} | pools}).fleet
        for pools in ({}, POOLS | FREE_TRANSFER)
    )
    assert disaggregated.ttft_s.mean == pytest.approx(aggregated.ttft_s.mean, rel=1e-6)
    assert disaggregated.tpot_s.mean == pytest.approx(aggregated.tpot_s.mean, rel=1e-6)


@pytest.mark.parametrize("engine", ENGINES)
def test_transfers_to_one_replica_share_its_link(engine):
    traffic = make_traffic(0, 0, message_tokens=1000, output_tokens=2)
    fleet = {"engine": engine, "prefill": {"replicas": 2}, "decode": {}} | build_link(500, 0.25)
    # 1 s of prefill on each replica, then 2 s on the link for each, plus the latency.
    assert get_ttfts_s(serve_traffic(traffic, fleet)) == [3.25, 5.25]


@pytest.mark.parametrize(("engine", "expected_s"), [("vllm", 6), ("trtllm", 6), ("sglang", 7)])
def test_a_full_decode_pool_delays_the_next_request(engine, expected_s):
    traffic = make_traffic(0, 1.5, message_tokens=1000, output_tokens=51)
    fleet = {"engine": engine, "prefill": {}, "decode": {"pool_tokens": 1500}} | FREE_TRANSFER
    # The first request decodes from 1 s to 6 s. SGLang starts the second prefill only then.
    result = serve_traffic(traffic, fleet)
    assert result.outcome.first_token_s.round(6).tolist() == [1, expected_s]
    assert result.bottleneck == "pool"


def test_blocks_that_await_a_transfer_block_the_prefill_pool():
    traffic = make_traffic(0, 0, message_tokens=1000, output_tokens=2)
    fleet = {"prefill": {"pool_tokens": 1500}, "decode": {}} | build_link(500)
    assert get_ttfts_s(serve_traffic(traffic, fleet)) == [3, 6]


@pytest.mark.parametrize("engine", ENGINES)
def test_the_next_turn_prefills_the_output_but_does_not_transfer_it(engine):
    traffic = make_traffic(0, turns=2, pause=1, message_tokens=1000, output_tokens=501)
    result = serve_traffic(traffic, {"engine": engine} | POOLS | FREE_TRANSFER)
    assert get_read_tokens(result) == [0, 1000]
    assert result.disaggregation.repeated_output_tokens == 500
    # The second prompt has 2,501 tokens, of which the decode pool has 1,500.
    assert result.disaggregation.transferred_bytes == (1000 + 1100) * TOKEN_BYTES


def test_each_pool_is_billed_for_its_own_gpus():
    fleet = {
        "gpu": "h100",
        "gpu_hour_usd": 2,
        "prefill": {"replicas": 3},
        "decode": {"gpu": "h200", "tensor_parallel": 2},
    }
    traffic = {"a": make_traffic(0, message_tokens=100)}
    result = sim.run({"duration": "1h", "traffic": traffic, "fleet": fleet}).fleet
    h200_usd = resolve_replica(Fleet(gpu="h200")).gpu_hour_usd
    assert (result.replicas, result.gpus) == (4, 5)
    assert result.monthly_usd == pytest.approx(720 * (3 * 2 + 2 * h200_usd))


@pytest.mark.parametrize(
    ("fleet", "message"),
    [
        ({"prefill": {}}, "both prefill and decode"),
        ({"kv_transfer": {"latency": 1}}, "kv_transfer has no effect"),
        (POOLS | {"autoscale": {"max_replicas": 2}}, "autoscale is not modelled"),
        (POOLS | {"events": [{"at": 1, "kind": "restart"}]}, "restart"),
        ({"prefill": {"expert_parallel": 2}, "decode": {}}, "prefill: expert_parallel=2"),
        ({"prefill": {}, "decode": {"gpu": "h1000"}}, "fleet.decode"),
        ({"prefill": {}, "decode": {"pool_tokens": 100}}, "In the decode pool"),
    ],
)
def test_unusable_settings_are_refused(fleet, message):
    with pytest.raises(InputError, match=message):
        serve_traffic(make_traffic(0, message_tokens=1000), fleet)


def test_pools_with_different_default_kv_formats_are_refused():
    pools = {"prefill": {"gpu": "h200"}, "decode": {"gpu": "b200"}}
    fleet = {"model": "deepseek-v3.2", "engine": "sglang", "tensor_parallel": 8} | pools
    with pytest.raises(InputError, match="bf16 in the prefill pool and to fp8 in the decode pool"):
        sim.run({"traffic": {"a": make_traffic(0, message_tokens=1000)}, "fleet": fleet})


@pytest.mark.parametrize("verb", [sim.curves, sim.diagnose])
@pytest.mark.parametrize("fleet", [POOLS, {"autoscale": {"max_replicas": 2}}])
def test_verbs_for_static_fleets_refuse_by_name(verb, fleet):
    with pytest.raises(InputError, match=f"fleet.{next(iter(fleet))}"):
        verb({"traffic": {"a": make_traffic(0, 1, message_tokens=100)}, "fleet": fleet})


@pytest.mark.parametrize(
    ("arrivals", "expected_s"), [({"clients": 10}, 0.015), ({"poisson": "1/s"}, 0)]
)
def test_only_closed_loop_clients_have_a_default_latency(arrivals, expected_s):
    traffic = {"arrivals": arrivals, "sessions": 20, "message_tokens": 100, "output_tokens": 3}
    result = sim.run({"traffic": {"a": traffic}, "fleet": POOLS}).fleet
    assert result.disaggregation.latency_s == pytest.approx(expected_s)


@pytest.mark.usefixtures("shared_data")
def test_catalog_error_on_disaggregated_benchmarks():
    """The latency was fitted to these rows, so this only guards against a regression."""
    table = disaggregated.read_table().query("concurrency * output_tokens <= 1100 * 1024")
    simulated_s = [disaggregated.simulate_row(row) for row in table.itertuples()]
    errors = np.median(np.abs(simulated_s / closed_loop.get_measured_s(table) - 1), axis=0)
    assert (errors < [0.33, 0.2]).all()
