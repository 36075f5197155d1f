"""Writing and reading the features, as ArrayRecord files that TFDS can open without TensorFlow.

Feature files mix the splits and can be read only once, so the records of all splits are written
side by side as they arrive, and TFDS describes the finished files.
"""

import concurrent.futures
import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from array_record.python import array_record_module as array_record
from etils import epath
from jaxtyping import Bool, Float

from cavp_jax import files
from cavp_jax.data.corpus import Indices
from cavp_jax.data.features import Features
from cavp_jax.data.readers.entries import Entry
from cavp_jax.errors import UserError

_READERS = 8  # Threads. A disk gives its full rate only with several reads under way.
_READING = concurrent.futures.ThreadPoolExecutor(_READERS)


class RegionArrays(NamedTuple):
    """The regions of a batch of images, padded to one number. `mask` is false in the padding."""

    features: Float[np.ndarray, "images regions width"]
    boxes: Float[np.ndarray, "images regions 4"]
    mask: Bool[np.ndarray, "images regions"]

    @classmethod
    def zeros(cls, images: int, regions: int, width: int, dtype: str) -> "RegionArrays":
        shape = (images, regions)
        return cls(
            np.zeros((*shape, width), dtype), np.zeros((*shape, 4), "f4"), np.zeros(shape, bool)
        )

    def put(
        self,
        row: int,
        features: Float[np.ndarray, "found width"],
        boxes: Float[np.ndarray, "found 4"] | None,
    ) -> None:
        """Fills one image's place with as many of its regions as fit."""
        count = min(len(features), self.mask.shape[1])
        self.features[row, :count] = features[:count]
        self.mask[row, :count] = True
        if boxes is not None and len(boxes):
            self.boxes[row, :count] = boxes[:count]


def record_file(folder: epath.Path, split: str) -> epath.Path:
    """Returns the file of a split's features in a prepared folder."""
    return folder / "tfds" / f"regions-{split}.array_record-00000-of-00001"


@contextlib.contextmanager
def _as_os_error() -> Iterator[None]:
    """Turns the RuntimeError by which ArrayRecord reports a failed write into an OSError."""
    try:
        yield
    except RuntimeError as error:
        raise OSError(str(error).partition(";")[0]) from error


class RecordWriter:
    """Writes the `tfds` folder of a prepared dataset."""

    def __init__(self, folder: epath.Path, width: int, dtype: str) -> None:
        import tensorflow_datasets as tfds

        self._folder = folder
        self._dtype = dtype
        self._writers: dict[str, array_record.ArrayRecordWriter] = {}
        self._counts: dict[str, int] = {}
        self._features = tfds.features.FeaturesDict(
            {
                "image_id": tfds.features.Text(),
                "captions": tfds.features.Sequence(tfds.features.Text()),
                "features": tfds.features.Tensor(
                    shape=(None, width), dtype=np.dtype(dtype).type, encoding="bytes"
                ),
                "boxes": tfds.features.Tensor(shape=(None, 4), dtype=np.float32, encoding="bytes"),
            }
        )
        (folder / "tfds").mkdir()

    def write(self, entry: Entry, item: Features) -> None:
        """Appends an image to its split's file."""
        split = str(entry.split)
        boxes = item.relative_boxes(entry.size)
        example = {
            "image_id": entry.key,
            "captions": [caption.raw for caption in entry.captions],
            "features": item.values.astype(self._dtype),
            "boxes": np.zeros((0, 4), np.float32) if boxes is None else boxes,
        }
        with _as_os_error():
            if split not in self._writers:
                # Uncompressed: decompressing would cost a training step more than reading does.
                path = os.fspath(record_file(self._folder, split))
                options = "group_size:1,uncompressed"
                self._writers[split] = array_record.ArrayRecordWriter(path, options)
            self._writers[split].write(self._features.serialize_example(example))
        self._counts[split] = self._counts.get(split, 0) + 1

    def close(self) -> None:
        """Ends the files, and describes them for TFDS."""
        import tensorflow_datasets as tfds

        with _as_os_error():
            for writer in self._writers.values():
                writer.close()
        tfds.folder_dataset.write_metadata(
            data_dir=self._folder / "tfds",
            features=self._features,
            split_infos=[
                tfds.core.SplitInfo(split, [count], files.size(record_file(self._folder, split)))
                for split, count in self._counts.items()
            ],
            check_data=False,
            description="Region features and captions, prepared by cavp-jax.",
        )


class RecordReader:
    """Reads the arrays straight from a record's bytes, several times faster than TFDS decodes."""

    def __init__(self, path: epath.Path, width: int, dtype: str) -> None:
        from tensorflow_datasets.proto import tf_example_pb2

        self._parse = tf_example_pb2.Example.FromString
        self._path = path
        self._width = width
        self._dtype = dtype
        # Reads are random, so whatever is read ahead is wasted.
        options = "readahead_buffer_size:0,max_parallelism:0"
        self._reader = array_record.ArrayRecordReader(
            os.fspath(path), options, file_reader_buffer_size=4096
        )

    def read_into(self, out: RegionArrays, rows: Indices, indices: Indices) -> None:
        """Copies the records with these indices into these rows of `out`."""

        def read_share(thread: int) -> None:
            for row, index in zip(rows[thread::_READERS], indices[thread::_READERS], strict=True):
                (record,) = self._reader.read([int(index)])
                fields = self._parse(record).features.feature
                features = np.frombuffer(fields["features"].bytes_list.value[0], self._dtype)
                boxes = np.frombuffer(fields["boxes"].bytes_list.value[0], np.float32)
                out.put(row, features.reshape(-1, self._width), boxes.reshape(-1, 4))

        try:
            for share in [_READING.submit(read_share, thread) for thread in range(_READERS)]:
                share.result()
        except (RuntimeError, IndexError) as error:
            raise UserError(
                f"{self._path} is damaged ({error}). Prepare the data again."
            ) from error
