"""All that knows about `pmap`, devices and hosts."""

import ctypes
import functools
import importlib.util
import os
import platform
from collections.abc import Callable

import jax
import numpy as np
from jax.experimental import multihost_utils
from jaxtyping import PyTree
from ml_collections import ConfigDict

from cavp_jax.data.batches import Shard
from cavp_jax.models.protocol import DEVICE_AXIS


def start(runtime: ConfigDict) -> None:
    """Joins the other hosts, and turns the persistent compilation cache on."""
    keep_freed_memory()
    if runtime.distributed and not jax.distributed.is_initialized():
        if runtime.coordinator:
            jax.distributed.initialize(
                runtime.coordinator,
                runtime.processes,
                runtime.process,
                cluster_detection_method="deactivate",
                coordinator_bind_address=runtime.coordinator,
            )
        else:
            jax.distributed.initialize()
    use_compilation_cache(runtime)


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


def use_compilation_cache(runtime: ConfigDict) -> None:
    if runtime.compilation_cache and not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update(
            "jax_compilation_cache_dir", os.path.expanduser(runtime.compilation_cache)
        )
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


def forget_programs() -> None:
    """Unloads what JAX has compiled, so that one process can train any number of runs.

    On a CPU a run's programs hold thousands of memory mappings. Linux allows a process 65,530 by
    default, and XLA aborts when it is refused one.
    """
    jax.clear_caches()


def precision(runtime: ConfigDict) -> str:
    if runtime.precision != "auto":
        return runtime.precision
    return "float32" if jax.default_backend() == "cpu" else "bfloat16"


def describe() -> str:
    return f"{jax.device_count()} × {jax.devices()[0].device_kind}"


def is_leader() -> bool:
    """Whether this is the one process that writes files and logs."""
    return jax.process_index() == 0


def barrier(name: str) -> None:
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices(name)


def shard(accumulate: int = 1) -> Shard:
    return Shard(jax.process_index(), jax.process_count(), jax.local_device_count() * accumulate)


def parallel(function: Callable, donate_first: bool = False) -> Callable:
    return jax.pmap(function, DEVICE_AXIS, donate_argnums=(0,) if donate_first else ())


@functools.cache
def _sharding() -> jax.NamedSharding:
    mesh = jax.sharding.Mesh(np.array(jax.local_devices()), (DEVICE_AXIS,))
    return jax.NamedSharding(mesh, jax.P(DEVICE_AXIS))


def scatter(tree: PyTree) -> PyTree:
    """Divides the first axis among this host's devices."""
    count = jax.local_device_count()
    parts = jax.tree.map(lambda x: x.reshape(count, -1, *x.shape[1:]), tree)
    return jax.device_put(parts, _sharding())


def replicate(tree: PyTree) -> PyTree:
    count = jax.local_device_count()
    copies = jax.tree.map(lambda x: np.broadcast_to(x, (count, *np.shape(x))), tree)
    return jax.device_put(copies, _sharding(), may_alias=False)


def gather(tree: PyTree) -> PyTree:
    """The inverse of `scatter`. It waits for the devices."""
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), jax.device_get(tree))


def gather_hosts(tree: PyTree) -> PyTree:
    """Joins the hosts' arrays along the first axis, for every host."""
    return multihost_utils.process_allgather(tree, tiled=True) if jax.process_count() > 1 else tree


def unreplicate(tree: PyTree) -> PyTree:
    """A copy on the host, which stays valid when the original is donated."""
    firsts = jax.device_get(jax.tree.map(lambda x: x.addressable_shards[0].data, tree))
    return jax.tree.map(lambda x: np.array(x[0]), firsts)
