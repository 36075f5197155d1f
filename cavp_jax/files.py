"""Reading text and JSON, and writing results that appear whole or not at all."""

import contextlib
import hashlib
import io
import json
import logging
import os
import pathlib
import shutil
import socket
from collections.abc import Callable, Iterator
from typing import Any

import filelock
import numpy as np
from etils import epath

from cavp_jax.errors import UserError

PathLike = str | os.PathLike
CACHE = "~/.cache/cavp_jax"
_UPLOADING = ".uploading"  # In a bucket's folder until all its files are there.
_MANIFESTS = ("dataset.json", "run.json")
MAX_TEXT_BYTES = 2 * 2**30  # Karpathy's dataset_coco.json has 0.14 GB.


def existing(path: PathLike) -> epath.Path:
    if not epath.Path(path).exists():
        raise UserError(f"{path} does not exist. Check the path.")
    return epath.Path(path)


def on_this_machine(path: PathLike) -> pathlib.Path:
    """An existing path, for the readers that cannot open a bucket."""
    if is_remote(path):
        raise UserError(f"{path} is not on this machine. Copy it here first.")
    return pathlib.Path(existing(path))


def absolute(path: PathLike) -> epath.Path:
    """Use this for `epath.Path.resolve`, which takes a bucket for a folder on this machine."""
    return epath.Path(path if is_remote(path) else os.path.abspath(path))


def size(path: PathLike) -> int:
    """Use this for `epath.Path.stat`, which fails if the file's owner or group has no name."""
    return epath.Path(path).stat().length if is_remote(path) else os.path.getsize(path)


def children(folder: epath.Path) -> list[epath.Path]:
    """What a folder holds now, by name; nothing if there is no such folder."""
    _forget_listings(folder)
    found = list(folder.iterdir()) if folder.exists() else []
    _forget_listings(folder)
    return sorted(child for child in found if child != folder)  # A bucket may list a folder itself.


def _forget_listings(path: epath.Path) -> None:
    """A bucket's client remembers its listings, and misses what other hosts and Orbax write."""
    if is_remote(path):
        epath.backend.fsspec_backend.fs(path).invalidate_cache()


def free_bytes(path: PathLike) -> int | None:
    """The room for a folder that need not exist yet. None for a bucket, or a drive of no size."""
    if is_remote(path):
        return None
    place = pathlib.Path(path).expanduser().absolute()
    disk = shutil.disk_usage(next(folder for folder in (place, *place.parents) if folder.exists()))
    return disk.free if disk.total else None


def readable_size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{max(count / 1e6, 1):,.0f} MB"


def read_text(path: PathLike, encoding: str = "utf-8", flag: str = "") -> str:
    """`flag` is the one with which the user could name another encoding."""
    file = existing(path)
    if file.is_dir():
        raise UserError(f"{path} is a folder. Name a file in it.")
    if size(file) > MAX_TEXT_BYTES:
        raise UserError(f"{path} is over the limit of 2 GiB for a text file. Split it.")
    remedy = "Save it as UTF-8"
    remedy += f", or name its encoding, as in {flag} cp1252 or {flag} utf-16." if flag else "."
    try:
        text = file.read_bytes().decode(encoding).removeprefix("\ufeff")
    except LookupError as error:
        raise UserError(f"{flag}: there is no text encoding called {encoding}.") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        where = f"{path}, line {line}"
        raise UserError(f"{where}: this is not {encoding.upper()} text. {remedy}") from error
    if "\0" in text:
        raise UserError(f"{path} holds NUL characters: it is not {encoding.upper()} text. {remedy}")
    return text


def visible_files(folder: pathlib.Path) -> list[pathlib.Path]:
    """In a folder on this machine and its subfolders, in order, without the hidden ones."""
    found = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if name[0] != "."]
        found += [pathlib.Path(parent, name) for name in names if name[0] != "."]
    return sorted(found)


def parse_json(text: str, where: object, make_object: Callable | None = None) -> Any:
    """`make_object` gets each JSON object as a list of pairs."""
    try:
        return json.loads(text, object_pairs_hook=make_object)
    except ValueError as error:
        raise UserError(
            f"{where} is not valid JSON: {error}. Repair it or save it again."
        ) from error
    except RecursionError as error:
        raise UserError(f"{where} nests too deeply to be one of the files we read.") from error


def read_json(path: PathLike) -> Any:
    return parse_json(read_text(path), path)


def write_bytes(path: PathLike, content: bytes) -> None:
    """Replaces the file in one step."""
    target = epath.Path(path)
    if is_remote(target):  # An object appears whole.
        target.write_bytes(content)
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.partial")
    try:
        draft.write_bytes(content)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: PathLike, value: Any, indent: int | None = None) -> None:
    write_bytes(path, (json.dumps(value, indent=indent) + "\n").encode())


def write_arrays(path: PathLike, **arrays: Any) -> None:
    content = io.BytesIO()
    np.savez(content, **arrays)
    write_bytes(path, content.getvalue())


def is_remote(path: PathLike) -> bool:
    return "://" in os.fspath(path)


def copy_file(source: epath.Path, target: epath.Path) -> None:
    """Between a bucket and this machine, in either direction."""
    make_folder(target.parent)
    with source.open("rb") as old, target.open("wb") as new:
        shutil.copyfileobj(old, new, 2**24)


def make_folder(folder: epath.Path) -> None:
    """A bucket needs no folders, and its client would create a bucket that was misspelt."""
    if not is_remote(folder):
        folder.mkdir(parents=True, exist_ok=True)


def upload_folder(local: PathLike, target: PathLike) -> None:
    """Copies a folder's files, as into a bucket. A manifest goes last, and so marks it as whole."""
    written = [file for file in pathlib.Path(local).rglob("*") if file.is_file()]
    for file in sorted(written, key=lambda file: file.name in _MANIFESTS):
        copy_file(epath.Path(file), epath.Path(target) / file.relative_to(local))


def delete_folder(folder: epath.Path) -> None:
    """Empties each file first: a mounted Google Drive keeps deleted files, within its quota."""
    if is_remote(folder):
        _forget_listings(folder)
        folder.rmtree(missing_ok=True)  # This may take only the object that stands for the folder.
    else:
        for file in pathlib.Path(folder).rglob("*"):
            shared_with_a_copy = file.is_symlink() or file.stat().st_nlink > 1
            if file.is_file() and not shared_with_a_copy:
                os.truncate(file, 0)
    folder.rmtree(missing_ok=True)
    _forget_listings(folder)


def is_free(path: PathLike) -> bool:
    """Whether nothing is there but an empty folder, or an upload that was cut short."""
    target = epath.Path(path)
    if not target.exists():
        return True
    if not target.is_dir():
        return False
    names = {child.name for child in children(target)}
    return not names or (_UPLOADING in names and names.isdisjoint(_MANIFESTS))


def refuse_overwrite(path: PathLike) -> None:
    if not is_free(path):
        raise UserError(f"{path} already exists. Choose another name, or delete it first.")


def _alive(process: str) -> bool:
    """Whether another process has this id."""
    try:
        os.kill(int(process), 0)
    except (OSError, ValueError) as error:
        return not isinstance(error, ProcessLookupError)
    return int(process) != os.getpid()


def local_twin(path: PathLike) -> epath.Path:
    """The path itself or, for a bucket, a place in the cache beside which its drafts can go."""
    if not is_remote(path):
        return absolute(path)
    digest = hashlib.sha256(os.fspath(epath.Path(path)).encode()).hexdigest()[:16]
    return epath.Path(CACHE).expanduser() / "uploads" / digest


@contextlib.contextmanager
def draft_beside(target: epath.Path) -> Iterator[epath.Path]:
    """A hidden folder for the length of the block. What a killed process left there is removed."""
    prefix = f".{target.name}.partial-{socket.gethostname()}-"
    target.parent.mkdir(parents=True, exist_ok=True)
    for old in target.parent.iterdir():
        if old.name.startswith(prefix) and not _alive(old.name.removeprefix(prefix)):
            delete_folder(old)
    draft = target.with_name(f"{prefix}{os.getpid()}")
    draft.mkdir()
    try:
        yield draft
    finally:
        delete_folder(draft)


@contextlib.contextmanager
def new_folder(path: PathLike) -> Iterator[epath.Path]:
    """Yields a hidden folder, which becomes `path` if the block succeeds and is removed if not."""
    refuse_overwrite(path)
    target = absolute(path)
    with draft_beside(local_twin(path)) as draft:
        yield draft
        refuse_overwrite(path)
        if is_remote(target):  # A bucket cannot rename.
            delete_folder(target)
            write_bytes(target / _UPLOADING, b"")
            upload_folder(draft, target)
            (target / _UPLOADING).unlink()
        else:
            if target.exists():
                target.rmdir()
            draft.rename(target)


@contextlib.contextmanager
def sole_writer(folder: epath.Path, wait: bool = False) -> Iterator[None]:
    """Holds a folder's lock, which the system frees however the process ends. Buckets have none."""
    if is_remote(folder):
        yield
        return
    folder.mkdir(parents=True, exist_ok=True)
    # A soft lock would outlive a job that was killed, and keep out its successor on another node.
    lock = filelock.FileLock(os.fspath(folder / ".lock"), fallback_to_soft=False)
    try:
        lock.acquire(blocking=wait)
    except filelock.Timeout as error:
        raise UserError(
            f"Another process is training in {folder}. Stop it, or choose another --workdir."
        ) from error
    except OSError as error:  # Such as Lustre, mounted without locks.
        logging.getLogger(__name__).warning("%s cannot be locked (%s).", folder, error)
    try:
        yield
    finally:
        lock.release()


def read_manifest(folder: PathLike, name: str, newest: int, remedy: str) -> dict[str, Any]:
    """The JSON file that describes a stored folder, if this release knows its format."""
    path = epath.Path(folder) / name
    if not path.exists():
        raise UserError(f"{folder} has no {name}. {remedy}")
    manifest = read_json(path)
    if not isinstance(manifest, dict) or not isinstance(manifest.get("format"), int):
        raise UserError(f"{path} was not written by cavp-jax. {remedy}")
    if manifest["format"] > newest:
        raise UserError(
            f"{path} has format {manifest['format']}, and this release reads up to {newest}. "
            "Upgrade cavp-jax."
        )
    return manifest
