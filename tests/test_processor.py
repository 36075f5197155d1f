"""What is chosen for a CPU, by the instruction sets that Linux lists."""

import jax
import numpy as np
import pytest

from cavp_jax.errors import UserError
from cavp_jax.runtime import cpu, devices

ZEN_3 = "fpu sse2 avx avx2 fma"
SKYLAKE = f"{ZEN_3} avx512f avx512bw"
ZEN_4 = f"{SKYLAKE} avx512_bf16"


@pytest.fixture
def on(monkeypatch, tmp_path):
    def describe(flags):
        if flags:
            (tmp_path / "cpuinfo").write_text(f"processor\t: 0\nflags\t\t: {flags}\nbugs\t: none\n")
        monkeypatch.setattr(cpu, "_DESCRIPTION", tmp_path / "cpuinfo")
        cpu.instruction_sets.cache_clear()

    monkeypatch.delenv(devices.PRECISION_VARIABLE)
    yield describe
    cpu.instruction_sets.cache_clear()


@pytest.mark.parametrize(
    ("flags", "precision", "eigen"),
    [(ZEN_3, "float32", True), (SKYLAKE, "float32", False), (ZEN_4, "bfloat16", False)],
)
def test_the_instruction_sets_choose_the_precision_and_the_library(on, flags, precision, eigen):
    on(flags)
    assert devices.precision() == precision
    assert bool(cpu.compiler_options(1300)) == eigen
    assert cpu.compiler_options(256) == cpu.compiler_options(None) == {}


def test_another_system_keeps_xlas_choices(on):
    on(None)
    assert (devices.precision(), cpu.compiler_options(1300)) == ("float32", {})


def test_the_config_and_then_the_environment_name_a_precision(on, monkeypatch):
    on(ZEN_4)
    assert devices.precision("float32") == "float32"
    monkeypatch.setenv("CAVP_JAX_PRECISION", "float32")
    assert (devices.precision(), devices.precision("bfloat16")) == ("float32", "bfloat16")
    monkeypatch.setenv("CAVP_JAX_PRECISION", "fp32")
    with pytest.raises(UserError, match="CAVP_JAX_PRECISION is 'fp32'. Use float32"):
        devices.precision()


def test_either_library_gives_numpys_product(on):
    on(ZEN_3)
    x = np.random.RandomState(0).randn(jax.local_device_count(), 128, 128).astype("f4")
    for width in (None, 1300):
        np.testing.assert_allclose(devices.Parallel(lambda x: x @ x, width)(x), x @ x, atol=1e-4)


def test_a_program_whose_memory_was_asked_for_is_not_compiled_again(caplog):
    x = devices.scatter(np.ones(jax.local_device_count(), "f4"))
    program = devices.Program(devices.Parallel(lambda x: x + 1), (x,))
    with jax.log_compiles():
        assert program.memory_needed() > 0
        program.function(x)
    assert caplog.text.count("Finished XLA compilation") == 1


@pytest.mark.parametrize(
    ("width", "batch_sizes", "cores", "count"),
    [
        (192, [40, 40], 2, 2),
        (192, [40, 40], 1, 1),
        (192, [40, 40], 3, 2),  # Three would need padding.
        (192, [100], 64, 4),
        (192, [40, 16], 8, 1),
        (192, [], 8, 1),
        (1300, [100, 100], 8, 1),
        (None, [100, 100], 8, 1),
    ],
)
def test_a_narrow_model_divides_its_batch_evenly_among_the_cores(width, batch_sizes, cores, count):
    assert cpu.device_count(width, batch_sizes, cores) == count
