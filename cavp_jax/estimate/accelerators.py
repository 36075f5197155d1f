"""Compiling for a device that is not here. XLA's GPU compiler needs only the card's description."""

import dataclasses
import functools
from typing import Any

import jax
from jax.experimental import topologies
from jaxtyping import PyTree

from cavp_jax.errors import UserError
from cavp_jax.models import fast
from cavp_jax.runtime import devices
from cavp_jax.settings import Precision

_MIB = 2**20
_JAX_SHARE = 0.75  # Of a GPU's memory, unless XLA_PYTHON_CLIENT_MEM_FRACTION says otherwise.
# Autotuning would run kernels. The other two only shorten the making of code that never runs.
_OPTIONS: dict[str, Any] = {
    "xla_gpu_autotune_level": 0,
    "xla_backend_optimization_level": 0,
    "xla_gpu_disable_gpuasm_optimizations": True,
}

_DESCRIPTION = """
platform_name: "CUDA" device_description_str: "{card.title}"
dnn_version_info {{ major: 9 minor: 8 }} runtime_version {{ major: 12 minor: 9 }}
gpu_device_info {{
  cuda_compute_capability {{ major: {major} minor: {minor} }}
  core_count: {card.cores} fpus_per_core: {card.lanes} clock_rate_ghz: {card.gigahertz}
  device_memory_size: {memory} memory_bandwidth: {bandwidth} l2_cache_size: {cache}
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: {card.threads}
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: {shared_for_a_block} shared_memory_per_core: {shared}
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
}}"""


@dataclasses.dataclass(frozen=True)
class Target:
    """Gives a remote GPU's precision and memory, from NVIDIA's data sheets.

    `lanes`, `threads` and `shared_kib` are one core's.
    """

    title: str
    capability: str
    memory_mib: int
    gigabytes_a_second: int
    cache_mib: int
    cores: int
    gigahertz: float
    lanes: int
    threads: int
    shared_kib: int

    @functools.cached_property
    def device(self) -> Any:
        major, minor = map(int, self.capability.split("."))
        description = _DESCRIPTION.format(
            card=self,
            major=major,
            minor=minor,
            memory=self.memory_mib * _MIB,
            bandwidth=self.gigabytes_a_second * 10**9,
            cache=self.cache_mib * _MIB,
            shared=self.shared_kib * 1024,
            shared_for_a_block=(self.shared_kib - (major >= 8)) * 1024,  # The driver keeps 1 KiB.
        )
        jax.devices()  # This loads the plug-ins.
        try:
            topology = topologies.get_topology_desc(
                self.title, "cuda", target_config=description, topology="1x1x1"
            )
        except (RuntimeError, NotImplementedError) as error:
            raise UserError(
                f"Compiling for another device needs JAX's GPU compiler, though no GPU ({error}). "
                "In a clone of cavp-jax, run: pip install --upgrade '.[cuda]'"
            ) from error
        return topology.devices[0]

    def precision(self, wanted: Precision) -> Precision:
        return devices.accelerator_precision(self.capability) if wanted == "auto" else wanted

    def memory_limit(self) -> int:
        return int(_JAX_SHARE * self.memory_mib * _MIB)

    def compile(self, program: devices.Program) -> jax.stages.Compiled:
        return self._trace(program).lower().compile(_OPTIONS)

    def result_shapes(self, program: devices.Program) -> PyTree:
        """Returns what `Program.result_shapes` would on this device."""
        shares = self._trace(program).out_info
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct((1, *x.shape), x.dtype), shares)

    def _trace(self, program: devices.Program) -> jax.stages.Traced:
        with fast.compiling_for("gpu"):
            return program.function.trace_for(self.device, *program.arguments)

    def memory_needed(self, program: devices.Program) -> int:
        return devices.memory_of(self.compile(program))


TARGETS = {
    "t4": Target("NVIDIA T4", "7.5", 15360, 320, 4, 40, 1.59, 64, 1024, 64),
    "l4": Target("NVIDIA L4", "8.9", 23034, 300, 48, 58, 2.04, 128, 1536, 100),
    "a100": Target("NVIDIA A100 40GB", "8.0", 40960, 1555, 40, 108, 1.41, 64, 2048, 164),
    "h100": Target("NVIDIA H100", "9.0", 81559, 3352, 50, 132, 1.98, 128, 2048, 228),
}


def find_target(name: str) -> Target:
    if name.lower() not in TARGETS:
        raise UserError(f"--target is {name!r}. Use one of {', '.join(TARGETS)}.")
    return TARGETS[name.lower()]
