"""Upgrades what earlier releases stored in prepared data, in memory.

A run keeps a copy of its data's `features`, so runs/migrations.py builds on this module.
"""

import ast
import contextlib
import dis
import hashlib
import inspect
import os
import pathlib
import sys
import types
from collections.abc import Iterator
from typing import Any

from cavp_jax import files, plugins
from cavp_jax.data.features import digest_of
from cavp_jax.plugins import modules

Json = dict[str, Any]

_OLD_DIGITS = 16  # Of a plug-in's digest, as release 0.2.0 computed it.


def upgrade_dataset(manifest: Json) -> Json:
    """Returns the content of a dataset.json of any format, as it is written today."""
    features = upgrade_features(manifest["features"])
    return {"units": "words"} | manifest | {"features": features}  # Format 1 has only words.


def upgrade_features(features: Json) -> Json:
    """Returns a manifest's `features`, with their resizing, and today's digest of a plug-in."""
    source = features.get("source")
    if source and "revision" in source:  # Objects have none, and are not resized.
        by_default = "bicubic" if source["grid"] else "longer-side"
        source = {"resize": by_default if "/" in source["backbone"] else ""} | source
    if source and source.get("code"):
        source = source | {"code": upgrade_digest(source["backbone"], source["code"])}
    return features | {"source": source}


def upgrade_digest(name: str, recorded: str) -> str:
    """Returns today's digest in place of an old one, if the code is still what was recorded.

    The old one covered whole files. This imports nothing, as the name may be a stranger's. The
    answer is kept in the user's cache, so that it outlasts an edit that changes no result.
    """
    if len(recorded) != _OLD_DIGITS:
        return recorded
    parent, _, attribute = name.rpartition(".")
    kept = (
        pathlib.Path(files.CACHE).expanduser() / "code" / digest_of(f"{name} {recorded}".encode())
    )
    with contextlib.suppress(Exception):  # The code may be missing, or in any state.
        if parent == "__main__":
            sources = _script_sources(getattr(sys.modules[parent], attribute))
        else:
            is_module = modules.Source(name).is_module(parent, attribute)
            sources = _module_sources(name if is_module else parent)
        old = hashlib.sha256("\0".join(sorted(set(sources))).encode()).hexdigest()
        if old.startswith(recorded):
            today = plugins.source_digest(name, imported=False)
            with contextlib.suppress(OSError):  # The cache may be read-only.
                files.write_bytes(kept, today.encode())
            return today
    return kept.read_text() if os.path.exists(kept) else recorded


def _script_sources(plugin: Any) -> Iterator[str]:
    """Yields the source of a script's plug-in, and of the bases, helpers and constants it uses."""
    waiting = [plugin]
    visited = {}  # By id, as not everything can be hashed.
    while waiting:
        item = waiting.pop()
        item = inspect.unwrap(getattr(item, "fget", item))  # A property, or a decorated function.
        if id(item) in visited:
            continue
        visited[id(item)] = item
        module = item.__name__ if inspect.ismodule(item) else getattr(item, "__module__", None)
        if module != "__main__":
            if module and modules.is_users(module, "__main__"):
                yield from _module_sources(module)
        elif inspect.isclass(item):
            waiting += [*item.__bases__, *vars(item).values()]
        elif inspect.isfunction(item):
            with contextlib.suppress(OSError):  # It is generated, as a dataclass's methods are.
                yield inspect.getsource(item)
                for name in _global_names(item.__code__) & item.__globals__.keys():
                    if plugins.is_plain(value := item.__globals__[name]):
                        yield f"{name} = {value!a}"
                    else:
                        waiting.append(value)


def _global_names(code: types.CodeType) -> set[str]:
    names = {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}
    return names.union(*map(_global_names, filter(inspect.iscode, code.co_consts)))


def _module_sources(first: str) -> Iterator[str]:
    """Yields the source of a module, and of the user's modules that it imports."""
    waiting = [first]
    visited = set()
    while waiting:
        name = waiting.pop()
        if name in visited or not modules.is_users(name, first):
            continue
        visited.add(name)
        if tree := modules.parse(name):
            yield ascii(modules.outline(tree))
            for node in ast.walk(tree):
                if isinstance(node, ast.Import):
                    waiting += [alias.name for alias in node.names]
                elif isinstance(node, ast.ImportFrom):
                    parent = modules.imported_from(node, name)
                    waiting += [parent, *(f"{parent}.{alias.name}" for alias in node.names)]
