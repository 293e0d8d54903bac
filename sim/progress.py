"""Progress reports from long computations to an interface's listener. Nothing here prints."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

Listener = Callable[[str, float | None], None]

COMPILING = "Compiling kernels (only the first time)"

_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)
_check: ContextVar[Callable[[], None] | None] = ContextVar("check", default=None)
_preview: ContextVar[Callable[[Any], None] | None] = ContextVar("preview", default=None)


def report(task: str, share_done: float | None = None) -> None:
    """Report the current task and, if known, its completed share (0 to 1)."""
    if check := _check.get():
        check()
    if listener := _listener.get():
        listener(task, share_done)


def report_preview(result: object) -> None:
    """Hand over a result whose verdict is final, while slower details are still missing."""
    if preview := _preview.get():
        preview(result)


def attach_listener(listener: Listener | None) -> AbstractContextManager[object]:
    """Send reports to `listener`. None mutes the inner steps of a study that reports itself."""
    return _listener.set(listener)


def attach_check(check: Callable[[], None]) -> AbstractContextManager[object]:
    """Call `check` at every report, even a muted one, so that it can end the work by raising.

    An enclosing check still applies.
    """
    outer = _check.get()

    def check_both() -> None:
        if outer:
            outer()
        check()

    return _check.set(check_both)


def attach_preview(preview: Callable[[Any], None] | None) -> AbstractContextManager[object]:
    return _preview.set(preview)


@contextmanager
def report_stage(task: str, share_done: float | None) -> Iterator[None]:
    """Report one stage of a long study, also in place of the steps within it."""
    outer = _listener.get()

    def report_outer(inner_task: str, _: float | None) -> None:
        if outer:
            outer(COMPILING if inner_task == COMPILING else task, share_done)

    report(task, share_done)
    with attach_listener(report_outer):
        yield
