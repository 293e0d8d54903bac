"""The kernel state of a disaggregated fleet."""

from typing import NamedTuple, Protocol

import numpy as np

from sim.fleet.records import Record, Records
from sim.fleet.state import FleetState
from sim.workload.columns import create_record_type

LINK_CONFIG = create_record_type(
    latency_ns=np.float64,
    send_block_ns=np.float64,  # The time of one of the decode pool's blocks on a prefill link,
    receive_block_ns=np.float64,  # and on a decode link.
    reserves_before_prefill=np.bool_,
)

# One rank's link, which serves its transfers in order.
PORT = create_record_type(
    idle_ns=np.float64,  # When its queued transfers end.
    busy_ns=np.float64,
    last_end_ns=np.int64,  # Of the newest transfer that it receives.
    pending_queue=np.int32,  # A decode rank's requests that have no blocks yet,
    received_queue=np.int32,  # and those whose transfer has ended.
)

TRANSFER = create_record_type(
    routed_ns=np.int64,  # To its decode rank.
    start_ns=np.int64,
    end_ns=np.int64,
    link_wait_ns=np.int64,
    num_blocks=np.int64,
)


class DisaggregatedState(NamedTuple):
    """A request has the same index in both pools. In `prefill` it has one output token."""

    receiver: Receiver
    prefill: FleetState
    decode: FleetState
    link_config: Records
    send_ports: Records
    receive_ports: Records
    transfers: Records
    transfer_links: Records
    """The linked lists of requests: transfers in order of `end_ns`, then the ports' queues."""


class Receiver(Protocol):
    """The operations of an engine that only disaggregated serving needs."""

    def reserve_prompt(self, state: FleetState, replica: Record, request: Record) -> int:
        """Allocate the prompt's blocks on a decode rank. Return its hit in blocks, or NONE."""

    def accept_prompt(self, state: FleetState, replica: Record, request: Record) -> None:
        """Record that the reserved blocks have been received."""

    def resume_admission(self, state: FleetState, replica: Record) -> None:
        """Record that a prefill rank has freed blocks outside of a step."""
