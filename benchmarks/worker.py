"""Time one call of the Python API in a process of its own, and print the figures as JSON."""

import gc
import json
import resource
import sys
import time

import sim
from sim.simulation.replay import replay_case
from sim.simulation.serve import serve_case

# What is timed besides the verbs.
STEPS = {"generate": lambda case: case.workload, "hosted": replay_case, "fleet": serve_case}


def time_job(job, given, settings, built, options):
    """Return the seconds and the requests. Traffic that is `built` is not timed."""
    subject = given if job == "calibrate" else sim.load(given, settings=settings)
    if built:
        len(subject.workload)
    gc.collect()
    start_s = time.perf_counter()
    (STEPS.get(job) or getattr(sim, job))(subject, **options)
    spent_s = time.perf_counter() - start_s
    return spent_s, len(getattr(subject, "__dict__", {}).get("workload", ()))


def _get_peak_rss():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def main(job, warm_up, given, settings, built, options):
    time_job(job, warm_up, settings, built, options)
    before = _get_peak_rss()
    wall_s, requests = time_job(job, given, settings, built, options)
    peak_rss = _get_peak_rss() - before
    print(json.dumps({"wall_s": wall_s, "peak_rss": peak_rss, "requests": requests}))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
