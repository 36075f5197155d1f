"""Metrics, as JSON Lines and as TensorBoard events."""

import contextlib
import functools
import json
import logging
import os
import tempfile
import time
from typing import Any

from etils import epath

from cavp_jax import files
from cavp_jax.data.features import digest_of
from cavp_jax.errors import abbreviate


def read_metrics(run: epath.Path) -> list[dict[str, Any]]:
    """Returns the rows of metrics.jsonl. A damaged line is left out, with a warning."""
    rows = list(map(_row, _lines(run)))
    if damaged := [number for number, row in enumerate(rows, 1) if row is None]:
        _warn_once(f"{run / 'metrics.jsonl'} is damaged. Left out line {abbreviate(damaged)}.")
    return list(filter(None, rows))


_warn_once = functools.cache(logging.getLogger(__name__).warning)  # A command reads it many times.


def _lines(run: epath.Path) -> list[bytes]:
    """Returns the lines of metrics.jsonl, without a last one that a kill has cut short."""
    path = run / "metrics.jsonl"
    return path.read_bytes().split(b"\n")[:-1] if path.exists() else []


def _row(line: bytes) -> dict[str, Any] | None:
    with contextlib.suppress(ValueError, RecursionError):
        match json.loads(line):
            case {"phase": str(), "step": int(), **values} as row:
                if all(isinstance(value, int | float) for value in values.values()):
                    return row
    return None


class MetricsLog:
    """Writes a run's logs on from their first `keep` rows. Later rows' steps will be redone."""

    def __init__(self, run: epath.Path, keep: int) -> None:
        self._path = run / "metrics.jsonl"
        lines = _lines(run)[:keep]  # A damaged line stays, as checkpoints count it.
        self._text = "".join(line.decode(errors="replace") + "\n" for line in lines)
        files.write_bytes(self._path, self._text.encode())
        self._events = _Events(run / "tensorboard", list(filter(None, map(_row, lines))))

    def write(self, row: dict[str, Any]) -> None:
        line = json.dumps(row) + "\n"
        self._events.add(row)
        if files.is_remote(self._path):
            self._text += line
        else:
            with self._path.open("a") as stream:
                stream.write(line)
            self.flush()

    def flush(self) -> None:
        """Makes the files current. A bucket cannot append, so there they are written whole."""
        if files.is_remote(self._path):
            files.write_bytes(self._path, self._text.encode())
        self._events.flush()

    def close(self) -> None:
        self._events.close()


class _Events:
    """Writes a fresh TensorBoard event file, in place of the old ones.

    `SummaryWriter` writes from a thread. A full disk kills that thread, and training would then
    wait for it for ever.
    """

    def __init__(self, folder: epath.Path, rows: list[dict[str, Any]]) -> None:
        from tensorboardX.event_file_writer import EventsWriter

        # A link may lead to a folder with other runs' events, so each file's name tells its run.
        suffix = f".{digest_of(os.fsencode(files.absolute(folder)))}"
        for old in files.children(folder):
            is_ours = old.name.endswith(suffix) or not os.path.islink(folder)
            if is_ours and old.name.startswith("events.out.tfevents."):
                old.unlink()
        # For a bucket the file grows on this machine, and each flush uploads it.
        self._folder = folder
        self._staging = tempfile.TemporaryDirectory() if files.is_remote(folder) else None
        local = self._staging.name if self._staging else folder
        os.makedirs(local, exist_ok=True)
        self.writer = EventsWriter(os.path.join(local, "events"), suffix)
        for row in rows:
            self.add(row)

    def add(self, row: dict[str, Any]) -> None:
        from tensorboardX.proto.event_pb2 import Event

        event = Event(wall_time=time.time(), step=row["step"])
        for name, value in row.items():
            if name not in ("phase", "step"):
                event.summary.value.add(tag=f"{row['phase']}/{name}", simple_value=value)
        self.writer.write_event(event)

    def flush(self) -> None:
        self.writer.flush()
        if self._staging:
            files.upload_folder(self._staging.name, self._folder)

    def close(self) -> None:
        self.writer.close()
        if self._staging:
            self._staging.cleanup()
