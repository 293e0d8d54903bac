"""A period of the traffic as a workload of its own."""

from dataclasses import replace

import numpy as np

from sim.workload.workload import NO_INDEX, Workload


def slice_period(workload: Workload, from_s: float, until_s: float) -> Workload:
    """Return the requests planned in this time, which now starts at zero.

    A session that is under way goes on with its next request, which is sent as planned.
    """
    arrival_s = workload.requests.arrival_s
    within = (arrival_s >= from_s) & (arrival_s <= until_s)
    if from_s == 0 and until_s >= workload.span_s and within.all():
        return workload
    period = workload.take(np.flatnonzero(within))
    requests, answers = period.requests, period.semantic_cache
    waves = np.unique(requests.wave[requests.wave != NO_INDEX])
    renumbered = np.full(len(workload) + 1, NO_INDEX, np.int32)  # NO_INDEX comes last.
    renumbered[waves] = np.arange(len(waves))
    requests = replace(
        requests,
        arrival_s=requests.arrival_s - from_s,
        response_started_by_s=requests.response_started_by_s - from_s,
        wave=renumbered[requests.wave],
        waits_for=renumbered[requests.waits_for],
    )
    if answers:
        row = np.cumsum(within, dtype=np.int32) - 1
        answers = replace(
            answers, lookup_rows=row[answers.lookup_rows[within[answers.lookup_rows]]]
        )
    ends_s = min(until_s, workload.span_s) if from_s < workload.span_s else until_s
    return replace(period, requests=requests, semantic_cache=answers, span_s=ends_s - from_s)
