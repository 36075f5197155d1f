"""Settings of the whole process. They are the command line's to make, never a library call's."""

import ctypes
import importlib.util
import os
import platform


def keep_freed_memory() -> None:
    """Makes glibc reuse large blocks. It must come before JAX starts its threads.

    On a CPU, XLA allocates a step's buffers anew at each step. glibc would hand them back to the
    kernel, and faulting them in again takes up to a third of the step.
    """
    accelerated = any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))
    if platform.libc_ver()[0] == "glibc" and not accelerated:
        trim_threshold, mmap_max, arena_max = -1, -4, -8  # From malloc.h.
        for option, value in ((trim_threshold, -1), (mmap_max, 0), (arena_max, 1)):
            ctypes.CDLL(None).mallopt(option, value)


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
