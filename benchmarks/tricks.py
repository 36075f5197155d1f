"""What each trick of `cavp_jax.models.fast` is worth: python -m benchmarks.tricks [TRICK]...

It compiles CAVP's two steps with one trick taken out, and times them in turn with the whole ones.
"""

import argparse
import contextlib
import pathlib
import statistics
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import jax

from benchmarks import ours, workload
from benchmarks.timing import seconds_each
from cavp_jax.cli import process
from cavp_jax.models import fast
from cavp_jax.models.fast import additive, history, live_rows, loop, products
from cavp_jax.runtime import devices


def _not_deferring(*gradients: Callable) -> Any:
    """Leaves these gradients inside the loop. With none named, it leaves all of them there."""
    deferred = loop.deferred

    def all_but_these(constants: Any, gradient: Callable) -> tuple:
        if not gradients or gradient in gradients:
            return constants, lambda x, y: y
        return deferred(constants, gradient)

    return mock.patch.object(loop, "deferred", all_but_these)


def _multiplying_all_rows() -> Any:
    product = live_rows.product
    gradient = live_rows.kernel_gradient
    return mock.patch.multiple(
        live_rows,
        product=lambda rows, kernel, live: product(rows, kernel, None),
        kernel_gradient=lambda x, dy, live: gradient(x, dy, None),
    )


def _plain_derivative(module: Any, name: str) -> Any:
    return mock.patch.object(module, name, getattr(module, name).fun)


TRICKS: dict[str, Callable[[], Any]] = {
    "padding": lambda: mock.patch.dict(products._TILE, clear=True),
    "rounding": lambda: mock.patch.object(fast, "to_compute_dtype", lambda x: x),
    "live-rows": _multiplying_all_rows,
    "recomputing": lambda: mock.patch.object(loop, "storing_products", lambda step: step),
    "history": lambda: mock.patch.object(history, "scan", jax.lax.scan),
    "tanh": lambda: _plain_derivative(additive, "_recomputed"),
    "bias-rule": lambda: _plain_derivative(products, "_finish"),
    "product-rule": lambda: _plain_derivative(products, "_whole_product"),
    "deferring": _not_deferring,
    "deferring-keys": lambda: _not_deferring(additive._gradient_after_the_loop),
    "deferring-regions": lambda: _not_deferring(products._regions_gradient),
}


@contextlib.contextmanager
def without(names: Sequence[str]) -> Iterator[None]:
    """What is traced inside the block lacks these tricks."""
    with contextlib.ExitStack() as patches:
        for name in names:
            patches.enter_context(TRICKS[name]())
        yield


def time_ratio(work: ours.Work, whole: ours.Work, rounds: int) -> float:
    """Returns the median of the work's time over the whole one's, in alternate rounds."""
    work.run(2)
    times = max(1, int(0.5 / seconds_each(whole.run, 2)))
    return statistics.median(
        seconds_each(work.run, times) / seconds_each(whole.run, times) for _ in range(rounds)
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tricks", description=__doc__)
    parser.add_argument("tricks", nargs="*", help=f"default: all of {', '.join(TRICKS)}")
    parser.add_argument("--objects", action="store_true", help="at the size of coco_objects")
    parser.add_argument("--images", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    process.keep_freed_memory()
    layers = (ours.OBJECTS_MODELS if options.objects else ours.MODELS)["cavp"]

    with tempfile.TemporaryDirectory() as folder:
        captions = workload.generated_captions(max(options.images, 200))
        data = workload.make_dataset(pathlib.Path(folder, "data"), captions, False, options.objects)

        def compiled(names: Sequence[str]) -> Iterator[tuple[str, ours.Work, int]]:
            with without(names):
                side = ours.Ours(layers, data, options.images, {})
                for name, work in side.works(["xe_step", "scst_step"]):
                    _, memory = work.compile()
                    work.run(1)
                    yield name, work, memory

        print(f"{devices.describe()}, jax {jax.__version__}, {devices.precision()}")
        wholes = list(compiled([]))
        for trick in options.tricks or TRICKS:
            pairs = zip(list(compiled([trick])), wholes, strict=True)
            for (name, work, memory), (_, whole, whole_memory) in pairs:
                ratio = time_ratio(work, whole, options.rounds)
                print(
                    f"Without {trick:18} {name:10} takes {ratio:.2f} of the time "
                    f"and {memory / whole_memory:.2f} of the memory",
                    flush=True,
                )


if __name__ == "__main__":
    main()
