"""The memory and step time of data-parallel attention and expert parallelism."""

import pytest

from sim import InputError
from sim.catalog.step_estimate import KERNEL_EFFICIENCY
from tests.hardware.test_catalog import build_replica


def compute_sent_vectors(**layout):
    """Return the hidden vectors that a GPU sends for a token in a layer of Qwen3-30B-A3B."""

    def get_token_s(link):
        gpu = {"memory": "80GiB", "bandwidth": "3TB/s", "bf16_tflops": 1000, "link": link}
        return build_replica(model="qwen3-30b-a3b", gpu_spec=gpu, **layout).step.token_s

    return (get_token_s("1GB/s") - get_token_s("2GB/s")) * 0.8 * 2e9 / (48 * 2048 * 2)


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        ({"tensor_parallel": 8, "expert_parallel": 8}, 2 * 2 * 7 / 8),  # Two all-reduces.
        ({"data_parallel": 8}, 2 * 7),  # An all-gather and a reduce-scatter.
        # Dispatch and combine, for each other GPU that has one of the token's 8 experts.
        ({"data_parallel": 8, "expert_parallel": 8}, 2 * 7 * (1 - (7 / 8) ** 8)),
    ],
)
def test_link_traffic_follows_the_layout(layout, expected):
    assert compute_sent_vectors(**layout) == pytest.approx(expected)


def test_ranks_repeat_the_dense_weights_but_not_the_latent_cache():
    replica = build_replica(model="deepseek-r1", gpu="h200", data_parallel=8, expert_parallel=8)
    weight_bytes = 653.91e9 / 8 + (671.03e9 - 653.91e9 - 2 * 0.93e9) + 2 * 2 * 0.93e9
    expected = ((140 - 2) * 2**30 - weight_bytes) / (61 * 576 * 2)
    assert replica.pool_tokens == pytest.approx(expected, rel=0.001)
    assert replica.total_pool_tokens == 8 * replica.pool_tokens


def test_whole_experts_wait_for_the_busiest_gpu():
    sharded, whole = (
        build_replica(model="minimax-m2.5", tensor_parallel=4, expert_parallel=n) for n in (1, 4)
    )
    assert whole.pool_tokens == sharded.pool_tokens
    assert whole.compute_tpot_s(32, 1000) > sharded.compute_tpot_s(32, 1000)


@pytest.mark.parametrize(
    ("fleet", "message"),
    [
        ({"tensor_parallel": 2, "expert_parallel": 2}, "has no routed experts"),
        ({"model": "qwen3-30b-a3b", "expert_parallel": 2}, "expert_parallel=2 must divide"),
    ],
)
def test_invalid_expert_parallel_is_refused(fleet, message):
    with pytest.raises(InputError, match=message):
        build_replica(**fleet)


def test_expert_reads_take_the_busiest_gpus_time():
    sharded, whole = (
        build_replica(model="minimax-m2.5", tensor_parallel=4, expert_parallel=n) for n in (1, 4)
    )
    excess = 2 * KERNEL_EFFICIENCY.expert_imbalance  # Two doublings.
    assert whole.step.experts_s == pytest.approx((1 + excess) * sharded.step.experts_s)


def test_trtllm_is_neither_simulated_nor_suggested_on_amd_gpus():
    with pytest.raises(InputError, match="only on NVIDIA"):
        build_replica(engine="trtllm", gpu="mi300x")
    with pytest.raises(InputError, match="b300") as error:
        build_replica(engine="trtllm", model="llama-3.1-70b", gpu="h100")
    assert "mi3" not in str(error.value)
