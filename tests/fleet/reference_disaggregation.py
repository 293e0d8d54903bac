"""A naive reference implementation of one vLLM prefill replica, one decode replica and a link."""

from math import ceil, inf

from tests.fleet.reference import ReferenceReplica, ReferenceRequest


class SteppedReplica(ReferenceReplica):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.in_flight, self.should_schedule = [], False

    def finish_step(self):
        if self.in_flight and self.in_flight[0][0] == self.now_us:
            for request in self.in_flight.pop(0)[1]:
                self.append_output_token(request)
            self.should_schedule = True

    def notify(self):
        self.should_schedule |= not self.in_flight

    def launch_steps(self, base_us, token_us):
        self.should_schedule = False
        while len(self.in_flight) <= self.overlap:
            tokens, emitting = self.schedule()
            if not tokens:
                return
            start_us = self.in_flight[-1][0] if self.in_flight else self.now_us
            self.in_flight.append((start_us + base_us + token_us * tokens, emitting))


class PrefillReplica(SteppedReplica):
    def release(self, request):
        if request.finish_us is None or len(request.peer.tokens) == len(request.tokens):
            super().release(request)

    def release_after_transfer(self, request):
        if request.blocks:
            super().release(request)
            self.notify()


def simulate_pools(requests, prefill, decode, base_us, token_us, block_us, latency_us):
    """Return the requests as clients see them, with the prefill replica's hits."""
    pairs = []
    for r in requests:
        first, second = (
            ReferenceRequest(r["arrival_us"], r["prompt"] + output, *[len(r["prompt"])] * 3)
            for output in (r["output"][:1], r["output"])
        )
        first.peer, second.peer = second, first
        pairs.append(first)
    unsent, pending, transfers, received = list(pairs), [], [], []
    now_us = link_idle_us = 0
    while unsent or any(first.peer.finish_us is None for first in pairs):
        now_us = prefill.now_us = decode.now_us = min(
            unsent[0].arrival_us if unsent else inf,
            transfers[0][0] if transfers else inf,
            *(replica.in_flight[0][0] for replica in (prefill, decode) if replica.in_flight),
        )
        assert now_us < inf
        decode.finish_step()
        order = prefill.running + prefill.waiting
        prefill.finish_step()
        for first in (r for r in order if r.finish_us is not None):
            if len(first.peer.tokens) == len(first.tokens):
                first.peer.first_token_us = first.peer.finish_us = now_us
            else:
                pending.append(first.peer)
                decode.notify()
        while transfers and transfers[0][0] == now_us:
            received.append(transfers.pop(0)[1])
            prefill.release_after_transfer(received[-1].peer)
            decode.notify()
        while unsent and unsent[0].arrival_us == now_us:
            prefill.waiting.append(unsent.pop(0))
            prefill.notify()
        if decode.should_schedule:
            while received:
                decode.running.append(request := received.pop(0))
                request.num_tokens += 1
                decode.append_output_token(request)
            while pending and not decode.waiting:
                if len(decode.running) + len(transfers) >= decode.max_running:
                    break
                decode.waiting.append(request := pending[0])
                if not decode.admit(request, inf):
                    decode.waiting.clear()
                    break
                decode.running.remove(pending.pop(0))
                new_blocks = ceil(request.prompt_tokens / decode.block_tokens) - len(request.blocks)
                request.num_computed_tokens = request.prompt_tokens
                decode.allocate_blocks(request)
                decode.cache_blocks(request)
                link_idle_us = max(link_idle_us, now_us) + new_blocks * block_us
                transfers.append((link_idle_us + latency_us, request))
            decode.launch_steps(base_us, token_us)
        if prefill.should_schedule:
            prefill.launch_steps(base_us, token_us)
    for first in pairs:
        first.peer.read_tokens = first.read_tokens
        first.peer.preemptions += first.preemptions
    return [first.peer for first in pairs]
