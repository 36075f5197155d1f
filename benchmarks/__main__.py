"""python -m benchmarks [--peer CHECKOUT]... [--json]"""

import argparse
import contextlib
import itertools
import json
import pathlib
import sys
import tempfile
from collections.abc import Callable, Iterator

import jax
import numpy as np

from benchmarks import host, ours, photos, workload
from benchmarks.peer import Peer, counterpart
from benchmarks.timing import Row, measure
from cavp_jax import recipes
from cavp_jax.cli import process
from cavp_jax.runtime import cpu, devices


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    works = [*ours.WORKS, "reward", "input", "extract"]
    parser.add_argument(
        "--peer", action="append", default=[], type=pathlib.Path, metavar="CHECKOUT"
    )
    parser.add_argument("--models", nargs="+", choices=ours.MODELS)
    parser.add_argument("--objects", action="store_true", help="at the size of coco_objects")
    parser.add_argument("--works", nargs="+", choices=works, default=works)
    parser.add_argument("--backbones", nargs="+", default=["dinov2", "siglip", "detr"])
    parser.add_argument("--images", type=int, help="default: 20 on a CPU, 100 on an accelerator")
    parser.add_argument("--rounds", type=int, default=3, help="the medians are over these")
    parser.add_argument(
        "--set", action="append", default=[], metavar="FIELD=VALUE", help="of the config"
    )
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    options.layers = ours.OBJECTS_MODELS if options.objects else ours.MODELS
    options.models = options.models or list(options.layers)
    if not set(options.models) <= set(options.layers):
        parser.error(f"--objects times {' and '.join(options.layers)}")
    if options.objects:
        recipe = recipes.COCO_OBJECTS
        options.images = options.images or recipe["xe"]["batch_size"]
        cpu.divide_into_devices(recipe["model"]["hidden"], [options.images])  # As `train` does.
    return options


def _rows(options: argparse.Namespace, folder: pathlib.Path) -> Iterator[Row]:
    checkouts = {counterpart(checkout): checkout for checkout in options.peer}
    images = options.images or (20 if jax.default_backend() == "cpu" else 100)
    real = workload.coco_captions()
    captions = real or workload.generated_captions(20_000)
    print(f"{devices.describe()}, {'COCO' if real else 'generated'} captions", file=sys.stderr)
    few = dict(itertools.islice(captions.items(), max(400, images)))
    datasets = {False: workload.make_dataset(folder / "sentences", few, False, options.objects)}

    @contextlib.contextmanager
    def peer_for(model: str | None, work: Callable[[], dict]) -> Iterator[Peer | None]:
        if model not in checkouts:
            yield None
            return
        np.savez(folder / "work.npz", **work())
        with contextlib.closing(Peer(checkouts[model], folder / "work.npz")) as peer:
            yield peer

    if "reward" in options.works:
        reward = host.RewardWork(captions)
        with peer_for(None, reward.for_peer) as peer:
            yield {"model": None, "images": 100} | measure(
                "reward", reward.run, options.rounds, peer
            )
    if "input" in options.works:
        pipeline = host.input_pipeline(datasets[False], 100)
        yield {"model": None, "images": 100} | measure("input", pipeline, options.rounds, None)

    for name in options.backbones if "extract" in options.works else ():
        extraction = photos.PhotoWork(name)
        row: Row = {"model": name, "images": len(extraction.photos)}
        yield row | measure("extract", extraction.run, options.rounds, extraction.peer())

    works, peak = [work for work in options.works if work in ours.WORKS], 0.0
    for name in options.models if works else ():
        paragraphs = name == "hierarchical"
        if paragraphs not in datasets:
            datasets[True] = workload.make_dataset(folder / "paragraphs", few, paragraphs=True)
        side = ours.Ours(
            options.layers[name],
            datasets[paragraphs],
            images,
            dict(s.split("=", 1) for s in options.set),
        )
        peak = peak or ours.matrix_peak(side.precision)
        shared = side.batch.regions._asdict() | {
            "tokens": side.batch.targets.tokens,
            "classes": side.vocab_size,
            "model": json.dumps(dict(side.settings.model.extra)),
            "bfloat16": side.precision == "bfloat16",
        }
        with peer_for(name, shared.copy) as peer:
            for work_name, work in side.works(works):
                compile_seconds, peak_bytes = work.compile()
                row = {"model": name, "images": images} | measure(
                    work_name, work.run, options.rounds, peer
                )
                yield row | {
                    "words": float(work.words()),
                    "compile_seconds": compile_seconds,
                    "peak_bytes": peak_bytes,
                    "precision": side.precision,
                    "matrix_peak": peak,
                    "share_of_peak": work.flops / row["seconds"] / peak,
                }
                del work
        process.forget_programs()


def _line(row: Row) -> str:
    text = f"{row['model'] or '':14} {row['work']:18} {1000 * row['seconds']:9.1f} ms"
    text += f" / {row['images']} images"
    if "words" in row:
        text += (
            f"  {row['share_of_peak']:4.0%} of {row['matrix_peak'] / 1e9:,.0f} GFLOP/s"
            f"  {row['words']:4.1f} words"
            f"  compiled in {row['compile_seconds']:3.0f} s  {row['peak_bytes'] / 2**30:4.1f} GiB"
        )
    if "peer" in row:
        text += f"  | {row['peer']} {1000 * row['peer_seconds']:.0f} ms"
        text += f", {row['peer_words']:.1f} words" if "peer_words" in row else ""
        text += f": {row['ratio']:.1f}×"
    return text


def main() -> None:
    process.keep_freed_memory()
    options, rows = _options(), []
    with tempfile.TemporaryDirectory() as folder:
        for row in _rows(options, pathlib.Path(folder)):
            print(_line(row), file=sys.stderr if options.json else sys.stdout, flush=True)
            rows.append(row | {"hardware": devices.describe()})
    if options.json:
        print(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
