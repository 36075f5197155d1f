"""What this machine has."""

import importlib.metadata
import os
import platform
from typing import Any

import jax

import cavp_jax
from cavp_jax.errors import UserError
from cavp_jax.metrics import java
from cavp_jax.runs import checkpoints
from cavp_jax.runtime import devices, hosts

_PACKAGES = ("jax", "jaxlib", "libtpu", "flax", "optax", "orbax-checkpoint", "numpy")


def survey() -> dict[str, Any]:
    """Describes the software and the devices, without naming the user or the host."""
    installed = {package.name: package.version for package in importlib.metadata.distributions()}
    wanted = [
        name for name in sorted(installed) if name in _PACKAGES or name.startswith("jax-cuda")
    ]
    versions = {"cavp-jax": cavp_jax.__version__, "python": platform.python_version()}
    return {
        "platform": f"{platform.system()} {platform.machine()}",
        "versions": versions | {name: installed[name] for name in wanted},
        "cpu_cores": os.cpu_count(),
        "backend": jax.default_backend(),
        "devices": devices.describe(),
        "hosts": jax.process_count(),
        "device_memory_bytes": devices.memory_limit(),
        "java": java.version(),
    }


def checkpoint_problem(workdir: str) -> str | None:
    """Saves a small checkpoint in the folder, reads and deletes it, and returns what failed."""
    try:
        hosts.on_leader(lambda: checkpoints.check_writable(workdir))
    except UserError as error:
        return str(error)
    return None
