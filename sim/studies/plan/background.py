"""Threads for the independent stages of a study. Kernels release the GIL."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import copy_context
from itertools import islice
from threading import Event
from typing import Any

from sim import progress

_POLL_S = 0.1


type _Submit = Callable[[Callable[[], Any]], Future[Any]]


@contextmanager
def run_in_background[T](
    stage: Callable[[], T], task: str, share_done: float
) -> Iterator[Future[T]]:
    """Run `stage` during the block, then wait for it while reporting `task` and `share_done`."""
    with _start_threads(1) as submit:
        yield (future := submit(stage))
        _wait_with_progress(future, task, share_done)


def iter_overlapped[T](
    stages: Iterable[Callable[[], T]], stage_count: int, task: str, max_share: float
) -> Iterator[T]:
    """Run two stages at a time, and yield their results in order.

    A stage is taken from `stages` once the result two before it has been consumed, so what it can
    depend on is the same on any machine.
    """
    pending, stages = deque[Future[T]](), iter(stages)
    with _start_threads(2) as submit:
        for index in range(stage_count):
            pending.extend(map(submit, islice(stages, 2 - len(pending))))
            _wait_with_progress(pending[0], task, max_share * index / stage_count)
            yield pending.popleft().result()


@contextmanager
def _start_threads(thread_count: int) -> Iterator[_Submit]:
    """Leaving the block cancels each unfinished stage at its next progress report."""
    is_cancelled = Event()

    def check_cancelled() -> None:
        if is_cancelled.is_set():
            raise CancelledError

    def run_stage(stage: Callable[[], Any]) -> Any:
        # An interface's callbacks may only be called from its own thread.
        with progress.attach_listener(None), progress.attach_check(check_cancelled):
            return stage()

    with ThreadPoolExecutor(thread_count) as executor:
        try:
            yield lambda stage: executor.submit(copy_context().run, run_stage, stage)
        finally:
            is_cancelled.set()


def _wait_with_progress(future: Future[Any], task: str, share_done: float) -> None:
    progress.report(task, share_done)
    while not wait([future], _POLL_S).done:
        progress.report(task, share_done)
