"""The prefix tree: which prompts share which tokens, without any token being kept.

A segment is an unbranched run of tokens. Offsets always count from the start of the prompt, so a
segment owns the tokens after `fork_tokens` up to `end_tokens`, and a prompt is (segment, length).
A prefix is named by the segment that owns its last token, and its length.
"""

from dataclasses import dataclass

import numpy as np

from sim.jit import inlined, kernel
from sim.workload.columns import Ints, Longs, to_kernel_ints

ROOT = -1


@dataclass(frozen=True)
class PrefixTree:
    """A row for each segment. Parents come before their children."""

    parent_segment_id: Ints
    """The segment that owns token `fork_tokens`, or ROOT if that is zero."""
    fork_tokens: Ints
    end_tokens: Ints

    def __len__(self) -> int:
        return len(self.parent_segment_id)

    def find_owner_segment(self, segment_id: Ints, tokens: Ints) -> Ints:
        """Return the segment that owns the first `tokens` of each prompt; ROOT for none."""
        return _find_owner_segments(
            self.parent_segment_id, self.fork_tokens, segment_id, to_kernel_ints(tokens)
        )

    def count_common_tokens(
        self, segment_id: Ints, tokens: Ints, other: Ints, other_tokens: Ints
    ) -> Ints:
        """Return the length of the prefix that each pair of prompts has in common."""
        shorter = np.minimum(tokens, other_tokens)
        return _count_common_tokens(
            self.parent_segment_id, self.fork_tokens, segment_id, other, shorter
        )

    def partition(
        self, segment_id: Ints, group: Ints, shared_tokens: Ints
    ) -> tuple[PrefixTree, Ints]:
        """Give each group a private copy of the segments beyond each prompt's `shared_tokens`.

        Return the new prefix tree and each prompt's segment in it.
        """
        *columns, new_segment_id = _partition_tree(
            self.parent_segment_id,
            self.fork_tokens,
            self.end_tokens,
            segment_id,
            group,
            shared_tokens,
        )
        return PrefixTree(*columns), new_segment_id


@inlined
def hash_pair(slots: Ints, first: int, second: int) -> int:
    """Return the first slot to probe for a pair of integers in an open-addressing hash table."""
    mixed = (np.int64(first) * 0x2545F4914F6CDD1D + np.int64(second)) * 0x3C79AC492BA7B653
    return int((mixed ^ (mixed >> 32)) & (len(slots) - 1))


@inlined
def _find_slot(slots: Ints, keys: Longs, first: int, second: int) -> int:
    """Return the slot that holds a pair, or else the free slot for it. Slots index `keys`."""
    slot = hash_pair(slots, first, second)
    while slots[slot] >= 0 and (keys[slots[slot], 0] != first or keys[slots[slot], 1] != second):
        slot = (slot + 1) & (len(slots) - 1)
    return slot


@kernel
def _find_owner_segments(parent: Ints, fork_tokens: Ints, segment_id: Ints, tokens: Ints) -> Ints:
    owner = np.empty(len(segment_id), np.int32)
    for row in range(len(segment_id)):
        owner[row] = find_owner(parent, fork_tokens, segment_id[row], tokens[row])
    return owner


@inlined
def find_owner(parent: Ints, fork_tokens: Ints, segment_id: int, tokens: int) -> int:
    while segment_id != ROOT and fork_tokens[segment_id] >= tokens:
        segment_id = int(parent[segment_id])
    return segment_id


@kernel
def _count_common_tokens(
    parent: Ints, fork_tokens: Ints, segment_id: Ints, other: Ints, max_tokens: Ints
) -> Ints:
    common = max_tokens.copy()
    for row in range(len(segment_id)):
        first_id, second_id = segment_id[row], other[row]
        while first_id != second_id:
            if first_id < second_id:  # The later segment cannot be an ancestor of the earlier one.
                first_id, second_id = second_id, first_id
            common[row] = min(common[row], fork_tokens[first_id])
            first_id = parent[first_id]
    return common


@kernel
def _partition_tree(
    parent: Ints, fork_tokens: Ints, end_tokens: Ints, segment_id: Ints, group: Ints, shared: Ints
) -> tuple[Ints, Ints, Ints, Ints]:
    originals = len(parent)
    depth = np.empty(originals, np.int64)
    for current_id in range(originals):
        depth[current_id] = 1 if parent[current_id] == ROOT else depth[parent[current_id]] + 1
    max_count = 0
    for row in range(len(segment_id)):
        max_count += depth[segment_id[row]]
    slots = np.full(1 << int(np.log2(max_count + 1) + 2), -1, np.int32)
    keys = np.empty((max_count, 2), np.int64)
    new = np.empty((3, originals + max_count), np.int32)
    for current_id in range(originals):
        new[0, current_id], new[1, current_id], new[2, current_id] = (
            parent[current_id],
            fork_tokens[current_id],
            end_tokens[current_id],
        )
    copies = 0
    path = np.empty(originals, np.int32)
    new_segment_id = np.empty(len(segment_id), np.int32)
    for row in range(len(segment_id)):
        owner = np.int64(group[row]) << 32 | shared[row]
        current_id, steps = segment_id[row], 0
        while current_id != ROOT and end_tokens[current_id] > shared[row]:
            known = slots[_find_slot(slots, keys, owner, current_id)]
            if known >= 0:
                current_id = originals + known
                break
            path[steps] = current_id
            steps += 1
            # The copy leaves the original in mid-segment.
            if shared[row] > fork_tokens[current_id]:
                break
            current_id = parent[current_id]
            if fork_tokens[path[steps - 1]] == shared[row]:
                break
        for step in range(steps - 1, -1, -1):
            original, copy = path[step], originals + copies
            slots[_find_slot(slots, keys, owner, original)] = copies
            keys[copies, 0], keys[copies, 1] = owner, original
            new[0, copy] = current_id
            new[1, copy] = max(fork_tokens[original], shared[row])
            new[2, copy] = end_tokens[original]
            current_id = copy
            copies += 1
        new_segment_id[row] = current_id
    size = originals + copies
    return new[0, :size].copy(), new[1, :size].copy(), new[2, :size].copy(), new_segment_id
