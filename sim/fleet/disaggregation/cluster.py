"""The SimPy environment of a disaggregated fleet, and the results of its transfers."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from sim.catalog.replica import ReplicaConfig
from sim.fleet.build import build_state
from sim.fleet.capacity import PromptTooLargeError
from sim.fleet.clients import count_clients
from sim.fleet.cluster import Cluster
from sim.fleet.disaggregation import block_receiver, pool_loop, radix_receiver
from sim.fleet.disaggregation.link import resolve_link
from sim.fleet.disaggregation.state import LINK_CONFIG, PORT, TRANSFER, DisaggregatedState
from sim.fleet.linked_list import create_lists
from sim.fleet.records import NS_PER_S
from sim.fleet.requests import FleetRequests
from sim.fleet.state import FleetState
from sim.jit import bind_kernel
from sim.scenario.disaggregation import Role
from sim.scenario.fleet import Fleet
from sim.workload.columns import Floats, Ints, Longs
from sim.workload.workload import Workload


@dataclass(frozen=True)
class Transfers:
    """The arrays have one element for each request, which is 0 if it had no transfer."""

    decode_replica: Ints
    """-1 if it had no transfer."""
    decode_wait_s: Floats
    """From being routed to a decode rank to getting blocks there."""
    transfer_s: Floats
    """Including the wait for the links."""
    queue_s: Floats
    """The waits after its prefill: for decode blocks, and for the links."""
    transferred_bytes: Floats
    decode_read_tokens: Longs
    """The prefix that its decode rank had cached, which is not transferred."""
    repeated_output_tokens: Longs
    """Earlier output in its prompt, which no prefill replica had been sent."""
    link_busy_s: float
    """Of the busiest rank's link."""
    latency_s: float
    prefill_rank_count: int


class DisaggregatedCluster(Cluster):
    def __init__(
        self,
        workload: Workload,
        requests: FleetRequests,
        fleet: Fleet,
        replicas: list[ReplicaConfig],
        seed: int,
    ) -> None:
        """`replicas` has the configuration of a prefill replica and of a decode replica."""
        prefill = _build_pool_state(workload, requests, fleet, "prefill", replicas[0], seed)
        decode = _build_pool_state(workload, requests, fleet, "decode", replicas[1], seed)
        prefill.requests["is_awaited"] = True
        prefill.requests["keeps_blocks"] = requests.output_tokens > 1
        decode.config["router_salt"] //= 2  # Random choices are independent between the pools.
        super().__init__(decode, requests, fleet)
        self.pool_states, self._replicas = [prefill, decode], replicas
        self._arrival_queue, self._last_send = int(decode.simulation["arrival_queue"][0]), (-1, -1)
        self._next_nodes, self._previous_nodes = (
            decode.queue_links[k].data for k in ("next", "prev")
        )
        self._sent_ns = decode.requests["sent_ns"].data
        self._block_bytes = replicas[1].block_tokens * replicas[1].kv_bytes_per_token

        link, link_config = resolve_link(fleet, count_clients(workload)), np.zeros(1, LINK_CONFIG)
        send_ns, receive_ns = (self._block_bytes * r.data_parallel * NS_PER_S for r in replicas)
        link_config["send_block_ns"] = send_ns / link.send_bytes_per_s
        link_config["receive_block_ns"] = receive_ns / link.receive_bytes_per_s
        link_config["latency_ns"] = link.latency_s * NS_PER_S
        link_config["reserves_before_prefill"] = is_sglang = fleet.engine == "sglang"
        receive_ports = np.zeros(rank_count := len(decode.replicas), PORT)
        receive_ports["pending_queue"] = len(requests) + 1 + np.arange(rank_count)
        receive_ports["received_queue"] = receive_ports["pending_queue"] + rank_count
        self._pools = DisaggregatedState(
            receiver=radix_receiver if is_sglang else block_receiver,
            prefill=prefill,
            decode=decode._replace(store=prefill.store),  # Both pools must have one type.
            link_config=link_config,
            send_ports=np.zeros(len(prefill.replicas), PORT),
            receive_ports=receive_ports,
            transfers=np.zeros(len(requests), TRANSFER),
            transfer_links=create_lists(len(requests), 1 + 2 * rank_count),
        )

    @cached_property
    def _run_until(self) -> Callable[..., int]:
        return bind_kernel(pool_loop.run_pools_until, self._pools, 0)

    def send_request(self, index: int) -> None:
        """Insert the request in the arrival queue, after only those just sent at the same time."""
        now_ns, (last_ns, last_index) = int(self.now), self._last_send
        previous = last_index if last_ns == now_ns else self._arrival_queue
        following = self._next_nodes[index] = self._next_nodes[previous]
        self._next_nodes[previous] = self._previous_nodes[following] = index
        self._previous_nodes[index], self._sent_ns[index] = previous, now_ns
        self._last_send = now_ns, index

    @property
    def is_idle(self) -> bool:
        sentinel = len(self.requests)
        return super().is_idle and bool(self._pools.transfer_links["next"][sentinel] == sentinel)

    def collect_transfers(self, row_count: int) -> Transfers:
        pools, (prefill_config, decode_config) = self._pools, self._replicas
        prefill, decode = pools.prefill.requests[:row_count], pools.decode.requests[:row_count]
        transfers = pools.transfers[:row_count]
        decode_wait_ns = (decode["admitted_ns"] - transfers["routed_ns"]) * (decode["replica"] >= 0)
        queue_ns = transfers["link_wait_ns"]
        if not pools.link_config["reserves_before_prefill"][0]:
            queue_ns = queue_ns + decode_wait_ns
        repeated_tokens = np.minimum(
            decode["num_repeated_blocks"].astype(np.int64) * decode_config.block_tokens,
            decode["num_prompt_tokens"] - 1,
        )
        output_blocks = repeated_tokens // prefill_config.block_tokens
        output_blocks -= prefill["num_repeated_blocks"]
        busy_ns = max(ports["busy_ns"].max() for ports in (pools.send_ports, pools.receive_ports))
        return Transfers(
            decode_replica=decode["replica"] // decode_config.data_parallel,
            decode_wait_s=decode_wait_ns / NS_PER_S,
            transfer_s=(transfers["end_ns"] - transfers["start_ns"]) / NS_PER_S,
            queue_s=queue_ns / NS_PER_S,
            transferred_bytes=transfers["num_blocks"] * self._block_bytes,
            decode_read_tokens=decode["read_tokens"].copy(),
            repeated_output_tokens=np.maximum(output_blocks, 0) * prefill_config.block_tokens,
            latency_s=float(pools.link_config["latency_ns"][0]) / NS_PER_S,
            prefill_rank_count=len(pools.send_ports),
            link_busy_s=float(busy_ns) / NS_PER_S,
        )


def _build_pool_state(
    workload: Workload,
    requests: FleetRequests,
    fleet: Fleet,
    role: Role,
    replica: ReplicaConfig,
    seed: int,
) -> FleetState:
    pool = fleet.build_pool(role)
    if role == "prefill":
        pool = pool.model_copy(update={"max_new_tokens": None})
        ones = np.ones_like(requests.output_tokens)
        requests = replace(requests, output_tokens=ones, kept_tokens=ones - 1)
    try:
        return build_state(workload, requests, pool, replica, seed)
    except PromptTooLargeError as error:
        raise PromptTooLargeError(f"In the {role} pool, {error}") from None
