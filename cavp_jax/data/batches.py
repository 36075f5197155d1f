"""Batches as a pure function of the seed and the step, so that resuming needs no saved iterator."""

import collections
import concurrent.futures
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np
from jaxtyping import Int, UInt32

from cavp_jax.data.codec import Targets, VocabularyMap
from cavp_jax.data.corpus import Indices
from cavp_jax.data.dataset import Split
from cavp_jax.data.records import RegionArrays

Step = TypeVar("Step")
T = TypeVar("T")


class Batch(NamedTuple):
    """One step's images and captions. An image has a row for each of its captions."""

    images: Int[np.ndarray, " images"]  # Indices into the split; −1 is padding.
    captions: Int[np.ndarray, "images rows"]  # Indices into its corpus; −1 is padding.
    regions: RegionArrays
    targets: Targets
    seeds: UInt32[np.ndarray, " images"]  # The run's seed: an input, so as not to be compiled in.


class Shard(NamedTuple):
    """This process's part of every batch."""

    process: int = 0
    processes: int = 1
    multiple: int = 1  # Its number of images must be a multiple of this.

    def take(self, images: Indices, size: int) -> Indices:
        """Pads a batch of up to `size` images to a fixed shape, and returns this part of it."""
        each = math.ceil(size / (self.processes * self.multiple)) * self.multiple
        padded = np.pad(images, (0, each * self.processes - len(images)), constant_values=-1)
        return padded[self.process * each : (self.process + 1) * each].astype(np.int32)


@dataclasses.dataclass(frozen=True)
class TrainingBatches:
    """Each epoch has every image once, with up to `rows` of its captions, none of them twice."""

    split: Split
    codec: VocabularyMap
    size: int  # Images in a batch, over all processes.
    rows: int  # Captions for each image.
    seed: tuple[int, ...]  # The run's, then whatever tells its phases apart.
    shard: Shard
    most_images: int = 0  # Use only so many, evenly spaced in the split; 0 for all.

    @property
    def images(self) -> int:
        return min(self.most_images or len(self.split), len(self.split))

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.images / self.size)

    def __call__(self, step: int) -> Batch:
        """Returns this process's part of the batch of a step, counted from the phase's start."""
        epoch, index = divmod(step, self.steps_per_epoch)
        order = _permutation(self.images, (*self.seed, epoch))
        chosen = order[index * self.size : (index + 1) * self.size] * len(self.split) // self.images
        images = self.shard.take(chosen, min(self.size, self.images))
        corpus = self.codec.corpus(self.split)
        first = corpus.image_starts[images]
        counts = np.where(images < 0, 0, corpus.image_starts[images + 1] - first)
        picks = np.tile(np.arange(self.rows), (len(images), 1))
        random = np.random.RandomState(0)
        for i in np.flatnonzero(counts > self.rows):
            random.seed([*self.seed, epoch, images[i]])  # Ten times as fast as making a new one.
            picks[i] = random.permutation(counts[i])[: self.rows]
        captions = np.where(picks < counts[:, None], first[:, None] + picks, -1).astype(np.int32)
        targets = self.codec.targets(corpus, captions)
        seeds = np.full(len(images), self.seed[0], np.uint32)
        return Batch(images, captions, self.split.read(images), targets, seeds)


@functools.lru_cache(maxsize=2)
def _permutation(count: int, seed: tuple[int, ...]) -> Indices:
    """Shuffles with RandomState, because NumPy promises that its streams never change."""
    return np.random.RandomState(seed).permutation(count)


def prefetch(
    load: Callable[[Step], T], steps: Iterable[Step], ahead: int = 8, threads: int = 2
) -> Iterator[T]:
    """Yields `load(step)` for each step in order, while threads load up to `ahead` more."""
    pool = concurrent.futures.ThreadPoolExecutor(threads)
    waiting: collections.deque[concurrent.futures.Future[T]] = collections.deque()
    try:
        for step in steps:
            waiting.append(pool.submit(load, step))
            if len(waiting) > ahead:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
