"""Settings of the whole process, which the command line makes and library calls never do."""

import contextlib
import ctypes
import importlib.util
import os
import platform
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from typing import Any, NoReturn

# Options of `mallopt`, from malloc.h.
_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3
_MMAP_MAX = -4
_ARENA_MAX = -8
_HUGE_BYTES = 2**30

STOPPED = 130  # The exit status after a stop request.
_GRACE_SECONDS = 2.5

# A forked worker's signals are not requests to stop its parent.
os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))


@contextlib.contextmanager
def stoppable() -> Iterator[None]:
    """Makes SIGTERM and Ctrl-C end the block with a `KeyboardInterrupt`, whatever it is doing.

    The exception may be lost in a finaliser, or wait for threads, so a watchdog repeats it. It
    cannot arrive at all while C code compiles or downloads, so the watchdog then ends the process,
    which is safe because every result appears whole. Training sets a handler of its own, and is
    left to save in its own time.
    """
    requested = threading.Event()
    ended = threading.Event()

    def interrupt(number: int, frame: object) -> None:
        requested.set()
        raise KeyboardInterrupt

    def report_unless_interrupt(ignored: Any) -> None:
        if ignored.exc_type is not KeyboardInterrupt:
            old_hook(ignored)

    def watch() -> None:
        with open(reader, "rb", buffering=0) as signals:
            while number := signals.read(1)[0]:
                if signal.getsignal(number) is interrupt and not ended.wait(_GRACE_SECONDS):
                    signal.pthread_kill(main_thread, signal.SIGTERM)
                    ended.wait(_GRACE_SECONDS)
                    print("Stopped.", file=sys.stderr, flush=True)
                    os._exit(STOPPED)  # An ordinary exit would wait for the threads again.

    main_thread = threading.get_ident()
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    watchdog = threading.Thread(target=watch, daemon=True)
    watchdog.start()
    old_writer = signal.set_wakeup_fd(writer)
    old_hook = sys.unraisablehook
    sys.unraisablehook = report_unless_interrupt
    numbers = signal.SIGINT, signal.SIGTERM
    old_handlers = {number: signal.signal(number, interrupt) for number in numbers}
    try:
        yield
    except BaseException as error:
        if not requested.is_set():
            raise
        traceback.clear_frames(error.__traceback__)  # Generators join their threads now.
        raise KeyboardInterrupt from error  # An interrupted import may raise ImportError.
    finally:
        ended.set()
        signal.set_wakeup_fd(old_writer)
        os.write(writer, b"\0")  # No signal has this number, which ends the watch.
        watchdog.join()
        os.close(writer)
        for number, handler in old_handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)
        sys.unraisablehook = old_hook


def exit_with(status: int) -> NoReturn:
    """Ends the process. After a stop request, it waits only briefly for threads that still run."""
    if status == STOPPED:
        timer = threading.Timer(_GRACE_SECONDS, os._exit, [STOPPED])
        timer.daemon = True
        timer.start()
    sys.exit(status)


def keep_freed_memory() -> None:
    """Makes glibc reuse large blocks. It must come before any thread starts.

    On a CPU, XLA allocates a step's buffers anew at each step. glibc would hand them back to the
    kernel, and faulting them in again takes up to a third of the step.

    Huge blocks do go back. A freed block is not always reused, so the heap grows to several times
    a step's buffers, which at the papers' batch size is more than a laptop has.
    """
    accelerated = any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))
    if platform.libc_ver()[0] == "glibc" and not accelerated:
        set_option = ctypes.CDLL(None).mallopt
        set_option(_TRIM_THRESHOLD, -1)
        set_option(_ARENA_MAX, 1)
        if not set_option(_MMAP_THRESHOLD, _HUGE_BYTES):  # An older glibc refuses so high a one.
            set_option(_MMAP_MAX, 0)


def load_gpu_compiler() -> None:
    """Lets JAX's CUDA plug-in load on a machine with no GPU. It must come before JAX starts."""
    os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")


def forget_programs() -> None:
    """Unloads all that JAX has compiled, so that one process can train any number of runs.

    On a CPU a run's programs hold thousands of memory mappings. Linux allows a process 65,530 by
    default, and XLA aborts when it is refused one.
    """
    import jax

    jax.clear_caches()
