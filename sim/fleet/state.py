"""The fleet kernel's state, and the interfaces of its components.

A component is a module of `@inlined` functions, held in a field of `FleetState`. A module is part
of the state's Numba type, so calls to it are resolved at compile time, and each combination of
components is compiled and cached separately.
"""

from typing import Any, NamedTuple, Protocol

from sim.catalog.step_time import StepCoefficients
from sim.fleet.records import Record, Records
from sim.workload.columns import Ints
lazy from sim.catalog.replica import ReplicaConfig
lazy from sim.fleet.requests import FleetRequests
lazy from sim.scenario.fleet import Fleet
lazy from sim.workload.workload import Workload


class FleetState(NamedTuple):
    """`config`, `simulation` and `batch` have one row each."""

    scheduler: Scheduler
    kv_cache: Any
    """A `KVCacheManager` with the further operations that `scheduler` requires."""
    eviction: EvictionPolicy
    store: StoreWriter
    scheduler_state: Any
    """Each component's own arrays, from its `create_state`, which is not compiled."""
    kv_cache_state: Any
    eviction_state: Any
    step_coefficients: StepCoefficients
    """In nanoseconds."""
    config: Records
    simulation: Records
    batch: Records
    segments: Records
    requests: Records
    queue_links: Records
    """Linked lists of requests: arrival, finished, SimPy, waiting, running and held queues."""
    clients: ClientState
    session_replicas: Ints
    """The replica that each session last used."""
    replicas: Records
    pools: Records
    ranges: Records
    bucket_links: Records
    """For each hash bucket of each pool, a linked list of ranges in the order they were cached."""


class ClientState(NamedTuple):
    """Empty if all traffic is open-loop. `LoadGenerator` fills it."""

    rows: Records
    waves: Records
    dependents: Ints
    """Rows by the wave that they wait for."""
    sends: Records
    """A binary heap of the released requests."""


class PrefixMatch(NamedTuple):
    """The result of a prefix cache lookup. Lengths are in blocks."""

    matched_blocks: int
    """The attention blocks found in the pool or the tier."""
    hit_blocks: int
    """The prefix that need not be computed."""
    local_hit_blocks: int
    """`hit_blocks` without the tier."""
    resident_blocks: int
    """The attention blocks of the hit that are in the pool. The rest are loaded from the tier."""
    is_ready: bool
    """False if the step being scheduled has yet to write the hit, and cannot also read it."""


class Scheduler(Protocol):
    def create_state(
        self, workload: Workload, requests: FleetRequests, fleet: Fleet, replica: ReplicaConfig
    ) -> Any: ...

    def schedule_step(self, state: FleetState, replica: Record) -> bool:
        """Build a batch and launch it. Return False if there is nothing to compute."""

    def finish_step(self, state: FleetState, replica: Record) -> None:
        """Deliver the output tokens of the oldest step in flight."""

    def preempt_request(self, state: FleetState, replica: Record, index: int) -> None:
        """Free the blocks of running request `index` and move it to the waiting queue."""

    def count_fast_forward_steps(self, state: FleetState, replica: Record) -> int:
        """Return how many of the next steps are certain to repeat the newest decode batch."""

    def prepare_fast_forward(self, state: FleetState, replica: Record, num_steps: int) -> None:
        """Do the work of `num_steps` such steps, other than advancing and allocating requests."""


class StoreWriter(Protocol):
    def write_prefix(self, state: FleetState, replica: Record, request: Record) -> None:
        """Publish the blocks of a scheduled request before they are released, if required."""


class KVCacheManager(Protocol):
    def create_state(
        self, replica: ReplicaConfig, request_count: int, segment_count: int, range_count: int
    ) -> Any: ...

    def match_prefix(self, state: FleetState, replica: Record, request: Record) -> PrefixMatch:
        """Look up the longest cached prefix of a request that is about to be admitted."""

    def probe_prefix(
        self, state: FleetState, replica: Record, request: Record, min_blocks: int
    ) -> int:
        """Return max(matched blocks, `min_blocks`) for a router, without changing the cache."""

    def classify_miss(
        self, state: FleetState, replica: Record, request: Record, match: PrefixMatch
    ) -> int:
        """Return the reason why the hit is shorter than the prefix that earlier requests sent."""

    def acquire_prefix(
        self, state: FleetState, replica: Record, request: Record, match: PrefixMatch
    ) -> None:
        """Reference the blocks of `match`, and add the time to load them to the batch."""

    def allocate_blocks(
        self, state: FleetState, replica: Record, request: Record, num_steps: int
    ) -> None:
        """Allocate blocks up to `num_computed_tokens`. `num_steps` is the number of fast-forwarded
        steps that computed the newest tokens, or 0 for an ordinary step."""

    def free_blocks(self, state: FleetState, replica: Record, request: Record) -> None:
        """Release all of the request's blocks. Cached ones stay until they are evicted."""

    def reset_cache(self, state: FleetState, pool: Record) -> None:
        """Empty a pool in which no block is referenced."""


class BlockManager(KVCacheManager, Protocol):
    """A KV cache manager over `block_pool`, as the vLLM and TensorRT-LLM schedulers require."""

    def align_chunk(self, state: FleetState, request: Record, start: int, num_tokens: int) -> int:
        """Return how many of `num_tokens` tokens after `start` one step may compute."""

    def count_admission_blocks(
        self, state: FleetState, request: Record, match: PrefixMatch, num_tokens: int
    ) -> int:
        """Return the new blocks that the prompt needs, if its first chunk has `num_tokens`."""

    def can_acquire(
        self,
        state: FleetState,
        replica: Record,
        request: Record,
        match: PrefixMatch,
        new_blocks: int,
    ) -> bool:
        """Whether `new_blocks` blocks would be free after acquiring `match`."""

    def prepare_allocation(
        self, state: FleetState, replica: Record, request: Record, num_tokens: int
    ) -> int:
        """Free obsolete blocks, and return the new blocks that `num_tokens` more tokens need."""

    def cache_full_blocks(
        self, state: FleetState, replica: Record, request: Record, num_steps: int
    ) -> None:
        """Add the request's full blocks to the prefix cache. `allocate_blocks` calls this too."""

    def limit_fast_forward(self, state: FleetState, replica: Record, request: Record) -> int:
        """Return how many decode steps a running request can take before its blocks need more
        than `allocate_blocks`, or could change the match of the first waiting request."""


class EvictionPolicy(Protocol):
    """Orders a pool's eviction candidates, which are rows of `state.ranges`.

    In the block pool, every cached range with a `ref_count` of 0 is a candidate, and a policy must
    keep the prefix invariant that `sim.fleet.kv_cache.block_pool` states. In the radix cache, only
    unlocked leaves are candidates, so any order is valid; a candidate whose record changes is
    removed first and then added again.
    """

    def record_release(self, state: FleetState, pool: Record, request: Record) -> None:
        """Record that `request` is about to release its blocks."""

    def select_victim(self, state: FleetState, pool: Record) -> int:
        """Return the candidate to evict. The block pool may evict only its last blocks."""

    def add_candidate(self, state: FleetState, pool: Record, index: int) -> None:
        """Record that range `index` has become a candidate."""

    def remove_candidate(self, state: FleetState, pool: Record, index: int) -> None:
        """Record that range `index` is no longer a candidate, or has been evicted entirely."""

    def demote_candidate(self, state: FleetState, pool: Record, index: int) -> None:
        """Make candidate `index`, a superseded state snapshot, the next victim."""

    def record_split(
        self, state: FleetState, pool: Record, upper_index: int, lower_index: int
    ) -> None:
        """Record that the lower keys of range `upper_index` moved to new range `lower_index`,
        which is a candidate if its `ref_count` is 0. Only the block pool calls this."""
