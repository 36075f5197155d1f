"""Checkpoints, through Orbax. Each is a tree of plain arrays, with notes in JSON."""

import contextlib
import errno
import logging
import os
import zlib
from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from jaxtyping import PyTree

from cavp_jax import files
from cavp_jax.errors import UserError
from cavp_jax.runtime import hosts

log = logging.getLogger(__name__)

_MARGIN = 2**21  # Bytes, for what Orbax writes beside the arrays.
# Orbax moves old checkpoints here, and `files.delete_folder` keeps them out of a Drive's trash.
_DISCARDED = "discarded"


class Saved(NamedTuple):
    number: int
    arrays: PyTree  # None if only the notes were read.
    notes: dict[str, Any]
    checksum: int  # Of the arrays.


def checksum(arrays: PyTree) -> int:
    """Returns the CRC-32 of all the arrays' bytes."""
    total = 0
    for leaf in jax.tree.leaves(arrays):
        total = zlib.crc32(np.ascontiguousarray(leaf).data, total)
    return total


class Checkpoints:
    """The numbered checkpoints in a folder. Each appears whole or not at all, and two are kept.

    Every host holds the same arrays, so the leader writes them alone, and each host reads alone.
    """

    def __init__(self, folder: epath.Path) -> None:
        self.folder = files.absolute(folder)
        self._damaged: set[int] = set()

    def numbers(self) -> list[int]:
        """Returns the numbers of the checkpoints that are there now, in order."""
        if not files.children(self.folder):  # This also refreshes a bucket's listing.
            return []
        with self._manager() as manager:
            return list(manager.all_steps())

    def latest(self, with_arrays: bool = True) -> Saved | None:
        """Returns the newest checkpoint that is intact, on the host, or None if there are none."""
        numbers = self.numbers()
        for number in sorted(set(numbers) - self._damaged, reverse=True):
            try:
                return self._restore(number, with_arrays)
            except Exception as error:  # Orbax and TensorStore raise many kinds.
                self._damaged.add(number)
                reason = str(error).partition("\n")[0][:150] or type(error).__name__
                log.warning(f"{self.folder}/{number} is damaged ({reason}); trying the one before.")
        if numbers:
            raise UserError(
                f"Every checkpoint in {self.folder} is damaged. Restore it from a copy."
            )
        return None

    def save(self, number: int, arrays: PyTree, notes: dict[str, Any]) -> None:
        """Writes a checkpoint, in place of any with this number or a higher one."""
        arrays = jax.tree.map(np.asarray, arrays)  # Orbax would give a scalar back as another type.
        leaves = jax.tree.leaves(arrays)
        if not all(np.isfinite(leaf).all() for leaf in leaves):
            raise UserError(
                "Training diverged: the weights are no longer finite, and were not saved. Start a "
                "new run with a lower learning_rate."
            )
        self._damaged = {older for older in self._damaged if older < number}
        if not hosts.is_leader():
            return
        content = ocp.args.Composite(
            arrays=ocp.args.PyTreeSave(arrays),  # type: ignore[call-arg]
            notes=ocp.args.JsonSave(notes | {"checksum": checksum(arrays)}),  # type: ignore[call-arg]
        )
        redone = [later for later in self.numbers() if later >= number]
        try:
            files.make_folder(self.folder)
            with self._manager(writing=True) as manager:
                for later in redone:
                    manager.delete(later)
                self._check_room(sum(leaf.nbytes for leaf in leaves))
                manager.save(number, args=content, force=True)
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
            raise UserError(
                f"A checkpoint could not be written to {self.folder}: {str(error)[:200]}. The "
                "earlier ones are intact. Free some space, and run the same command again."
            ) from error
        files.delete_folder(self.folder / _DISCARDED)

    def _manager(self, writing: bool = False) -> contextlib.closing[ocp.CheckpointManager]:
        host = jax.process_index()
        alone = ocp.options.MultiprocessingOptions(host, {host})
        options = ocp.CheckpointManagerOptions(
            max_to_keep=2,
            create=False,
            cleanup_tmp_directories=writing,
            todelete_subdir=None if files.is_remote(self.folder) else _DISCARDED,
            enable_async_checkpointing=False,
            lightweight_initialize=True,
            multiprocessing_options=alone,
        )
        # Compression would save under a tenth of the size, and triple the processor's work.
        arrays = ocp.PyTreeCheckpointHandler(use_compression=False, multiprocessing_options=alone)
        handlers = ocp.handlers.create_default_handler_registry(
            arrays=arrays, notes=ocp.JsonCheckpointHandler(multiprocessing_options=alone)
        )
        manager = ocp.CheckpointManager(self.folder, options=options, handler_registry=handlers)
        return contextlib.closing(manager)

    def _check_room(self, size: int) -> None:
        """Raises if the disk is too full, which Orbax would report in pages of tracebacks."""
        free = files.free_bytes(self.folder)
        if free is not None and free < size + _MARGIN:
            reason = f"{os.strerror(errno.ENOSPC)} for a checkpoint of {size / 1e6:,.0f} MB"
            raise OSError(errno.ENOSPC, reason)

    def _restore(self, number: int, with_arrays: bool) -> Saved:
        items: dict[str, Any] = {"notes": ocp.args.JsonRestore()}
        if with_arrays:
            items["arrays"] = ocp.args.PyTreeRestore()
        with self._manager() as manager:
            restored = manager.restore(number, args=ocp.args.Composite(**items))
        notes = dict(restored["notes"])
        expected = notes.pop("checksum")
        if with_arrays and checksum(restored["arrays"]) != expected:
            raise ValueError("its checksum differs")
        return Saved(number, restored.get("arrays"), notes, expected)
