"""Process-wide settings and signal handling, which only the command line may apply."""

import ctypes
import gc
import io
import os
import signal
import socket
import sys
import threading
import time
from typing import NoReturn

from sim import files

_UNWINDING_S = 0.7
_SHOW_CURSOR = "\x1b[?25h"
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # From malloc.h.
_stopping = threading.Lock()


def prepare_process() -> None:
    # No matrix here is large, and idle BLAS threads spin on every core while NumPy loads.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Pydantic would otherwise read the metadata of every installed package.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    # Imports make objects that live to the end; searching them for cycles is a fifth of a run.
    gc.set_threshold(200_000)
    _keep_freed_memory()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # Not every console can show "×".
    threading.Thread(target=_watch_signals, args=_create_signal_sockets(), daemon=True).start()


def _keep_freed_memory() -> None:
    """Have glibc reuse freed arrays. Otherwise the system maps and clears new pages for most."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_TRIM_THRESHOLD, 2**30)
        mallopt(_M_MMAP_THRESHOLD, 2**25)  # The highest that it accepts.
        mallopt(_M_ARENA_MAX, 1)


def finish_process() -> None:
    gc.freeze()  # Skips the garbage collections at interpreter exit.


def stop_interrupted() -> NoReturn:
    """Leave at once, whatever other threads are doing, with no worker or scratch file behind."""
    from multiprocessing import active_children

    with _stopping:
        try:
            files.remove_unfinished_files()
            for worker in active_children():
                worker.kill()
            os.write(2, f"{_SHOW_CURSOR * os.isatty(2)}cachecast: interrupted.\n".encode())
        finally:
            os._exit(128 + signal.SIGINT)


def _create_signal_sockets() -> tuple[socket.socket, socket.socket]:
    sender, receiver = socket.socketpair()
    sender.setblocking(False)
    signal.set_wakeup_fd(sender.fileno())
    return sender, receiver


def _watch_signals(sender: socket.socket, receiver: socket.socket) -> None:
    """Python raises KeyboardInterrupt only between bytecodes, so never inside a kernel."""
    with sender, receiver:
        while receiver.recv(1)[0] != signal.SIGINT:
            pass
        time.sleep(_UNWINDING_S)
        stop_interrupted()
