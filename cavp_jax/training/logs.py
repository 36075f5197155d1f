"""Metrics, as JSON Lines and as TensorBoard events."""

import importlib.util
import json
import os
import time
from typing import Any

from etils import epath

from cavp_jax import files


def read_metrics(run: epath.Path) -> list[dict[str, Any]]:
    """The complete lines. A kill may have cut the last one short."""
    path = run / "metrics.jsonl"
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines]


class MetricsLog:
    """Continues after the first `keep` lines: later ones belong to steps that will be redone."""

    def __init__(self, run: epath.Path, keep: int) -> None:
        self._path, rows = run / "metrics.jsonl", read_metrics(run)[:keep]
        self._text = "".join(json.dumps(row) + "\n" for row in rows)
        files.write_bytes(self._path, self._text.encode())
        wanted = importlib.util.find_spec("tensorboardX")  # A bare training machine may do without.
        self._events = _Events(run / "tensorboard", rows) if wanted else None

    def write(self, row: dict[str, Any]) -> None:
        line = json.dumps(row) + "\n"
        if self._events:
            self._events.add(row)
        if files.is_remote(self._path):
            self._text += line
        else:
            with self._path.open("a") as stream:
                stream.write(line)
            self.flush()

    def flush(self) -> None:
        """A bucket cannot append, so its logs are written whole, before each checkpoint."""
        if files.is_remote(self._path):
            files.write_bytes(self._path, self._text.encode())
        if self._events:
            self._events.writer.flush()

    def close(self) -> None:
        if self._events:
            self._events.writer.close()


class _Events:
    """A fresh event file in place of the old ones.

    `SummaryWriter` writes from a thread. A full disk kills that thread, and training would then
    wait for it for ever.
    """

    def __init__(self, folder: epath.Path, rows: list[dict[str, Any]]) -> None:
        from tensorboardX.event_file_writer import EventsWriter

        folder.mkdir(parents=True, exist_ok=True)
        for old in folder.glob("events.out.tfevents.*"):
            old.unlink()
        self.writer = EventsWriter(os.fspath(folder / "events"))
        for row in rows:
            self.add(row)

    def add(self, row: dict[str, Any]) -> None:
        from tensorboardX.proto.event_pb2 import Event

        event = Event(wall_time=time.time(), step=row["step"])
        for name, value in row.items():
            if name not in ("phase", "step"):
                event.summary.value.add(tag=f"{row['phase']}/{name}", simple_value=value)
        self.writer.write_event(event)
