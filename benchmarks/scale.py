"""python -m benchmarks.scale: `prepare` and the start of training, with all of COCO's captions."""

import json
import os
import pathlib
import resource
import subprocess
import sys
import tempfile
import time
import tracemalloc

import h5py
import numpy as np

from benchmarks import host, workload
from cavp_jax.data.dataset import Dataset
from cavp_jax.data.text import tokenize
from cavp_jax.metrics.rewards import Reward
from cavp_jax.settings import SelfCriticalPhase

_CLI = [sys.executable, "-c", "import sys, cavp_jax.cli; sys.exit(cavp_jax.cli.main())"]


def _write_inputs(folder: pathlib.Path) -> None:
    """Karpathy's layout, and features of 4 × 32."""
    captions = workload.coco_captions() or sys.exit("This needs pycocoevalcap's SPICE jar.")
    images = [
        {
            "cocoid": int(key),
            "split": "val" if index < 5000 else "test" if index < 10_000 else "train",
            "sentences": [{"raw": text, "tokens": tokenize(text)} for text in texts],
        }
        for index, (key, texts) in enumerate(captions.items())
    ]
    (folder / "captions.json").write_text(json.dumps({"images": images}))
    with h5py.File(folder / "features.h5", "w") as h5:
        h5["image_id"] = [int(key) for key in captions]
        h5["features"] = np.random.default_rng(0).random((len(captions), 4, 32), np.float32)
    print(f"{len(captions):,} images, {sum(map(len, captions.values())):,} captions")


def _write_wide(folder: pathlib.Path) -> None:
    for images in (500, 5000):
        workload.make_dataset(folder / str(images), workload.generated_captions(images), False)


def _read_wide(folder: pathlib.Path) -> None:
    host.input_pipeline(Dataset(folder), 100)(50)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"input pipeline over {folder.name} images of 36 × 2048: {peak / 1e3:.0f} MB")


def _rewards(folder: pathlib.Path) -> None:
    dataset = Dataset(folder / "data")
    split = dataset.split("train")
    tracemalloc.start()
    reward = Reward(SelfCriticalPhase().reward, split.corpus.by_image(), dataset.frequencies(), str)
    reward.against(np.arange(100))
    print(f"reward tables: {tracemalloc.get_traced_memory()[1] / 1e6:.0f} MB at their peak")


def _prepare(folder: pathlib.Path) -> None:
    flags = "--captions captions.json --features features.h5 --out data".split()
    began = time.perf_counter()
    process = subprocess.Popen([*_CLI, "prepare", *flags], cwd=folder, stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    print(f"prepare: {time.perf_counter() - began:.0f} s, {usage.ru_maxrss / 1e3:.0f} MB")


def _start(folder: pathlib.Path) -> None:
    """Until the first step is logged, which is when the third has been sent off."""
    flags = "--config=flickr8k_cavp --data=data --workdir=run --config.runtime.log_every=1".split()
    flags.append("--config.runtime.compilation_cache=")
    began, log = time.perf_counter(), folder / "run/metrics.jsonl"
    with subprocess.Popen([*_CLI, "train", *flags], cwd=folder) as process:
        while process.poll() is None and not (log.exists() and log.stat().st_size):
            time.sleep(0.05)
        assert process.poll() is None
        process.kill()
    print(f"first step logged after {time.perf_counter() - began:.0f} s, compilation included")


_STAGES = {
    f.__name__: f for f in (_write_inputs, _prepare, _start, _rewards, _write_wide, _read_wide)
}


def main() -> None:
    """Each stage has a process of its own, because a child inherits its parent's peak memory."""
    if sys.argv[1:2] and sys.argv[1] in _STAGES:
        _STAGES[sys.argv[1]](pathlib.Path(sys.argv[2]))
        return
    with tempfile.TemporaryDirectory() as folder:
        for name in _STAGES:
            for place in ("500", "5000") if name == "_read_wide" else ("",):
                stage = [sys.executable, "-m", "benchmarks.scale", name, f"{folder}/{place}"]
                subprocess.run(stage, check=True)


if __name__ == "__main__":
    main()
