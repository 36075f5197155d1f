"""The code and the values that a plug-in in a script or a notebook uses, read from its objects.

A notebook has no file, and a script's constants may come from its command line.
"""

import argparse
import ast
import contextlib
import dataclasses
import enum
import functools
import hashlib
import inspect
import numbers
import pathlib
import re
import types
from collections.abc import Iterator
from typing import Any

from cavp_jax.plugins import modules

Entries = dict[tuple[int, str], str]  # By an object's number, and the name of what it holds.

_PLAIN = (str, bytes, numbers.Number, type(None), range, slice, enum.Enum, pathlib.PurePath)
_RECORDS = (argparse.Namespace, types.SimpleNamespace)
# The attributes in which properties, methods and libraries' decorators keep their functions.
_WRAPPED = ("__wrapped__", "__func__", "fget", "func", "fwd", "bwd", "jvp")
_MUTATORS = {"append", "extend", "insert", "add", "update", "setdefault", "pop", "clear", "remove"}


def script_code(plugin: Any) -> list[str]:
    """Describes a plug-in as it is now.

    What its own code writes to, such as a cache or a counter, counts as it was first seen.
    """
    walk = _Walk()
    walk.entries[-1, ""] = ascii(walk.describe(plugin))
    first = _first_seen(plugin)
    entries = {
        place: first.setdefault(place, text) if walk.written & {*place[1].split(".")} else text
        for place, text in walk.entries.items()
    }
    return [f"{place} {text}" for place, text in entries.items()]


@functools.cache
def _first_seen(plugin: Any) -> Entries:
    return {}


class _Walk:
    def __init__(self) -> None:
        self.entries: Entries = {}
        self.written: set[str] = set()  # The names of the variables and attributes that change.
        self._visited: dict[int, tuple[int, Any]] = {}  # By id, as not everything can be hashed.

    def describe(self, value: Any) -> Any:
        """Returns a value in plain terms. An object is a number, and its parts go to `entries`."""
        if isinstance(value, _PLAIN):
            return value
        if isinstance(value, re.Pattern):
            return value.pattern, value.flags
        if isinstance(value, dict):
            items = sorted(value.items(), key=lambda item: ascii(self.describe(item[0])))
            return {"items": self.describe(items)}
        if isinstance(value, set | frozenset):
            return sorted(ascii(self.describe(item)) for item in value)
        if isinstance(value, list | tuple):
            return [self.describe(item) for item in value]
        if hasattr(type(value), "__array__"):
            with contextlib.suppress(TypeError, RuntimeError):  # JAX's random keys are no arrays.
                if not (array := value.__array__()).dtype.hasobject:
                    return array.shape, hashlib.sha256(array.tobytes()).hexdigest()
            return repr(value)
        if id(value) not in self._visited:
            number = len(self._visited)
            self._visited[id(value)] = number, value
            for name, part in self._parts(value):
                self.entries[number, name] = ascii(self.describe(part))
        return "object", self._visited[id(value)][0]

    def _parts(self, value: Any) -> Iterator[tuple[str, Any]]:
        """Yields what a module, a class, a function or another object consists of, by name."""
        if inspect.ismodule(value):
            yield "module", _code_in(value.__name__, "", value) or value.__name__
        elif inspect.isclass(value) and value.__module__ != "__main__":
            kind: Any = value
            yield "class", _code_in(kind.__module__, kind.__qualname__, kind) or kind.__name__
        elif inspect.isclass(value):
            yield "bases", value.__bases__
            yield from _class_members(value)
        elif inspect.isfunction(value) and _is_users(value.__globals__.get("__name__", "")):
            yield from self._function_parts(value)
        elif isinstance(value, functools.partial):
            yield "partial", (value.func, value.args, value.keywords)
        elif inspect.ismethod(value):
            yield "method", (value.__func__, value.__self__)
        elif inner := _wrapped(value):
            yield "wrapper", inner
        elif callable(value) and hasattr(value, "__name__"):  # A library's function.
            yield "function", value.__name__
            yield from _closure(value)  # Such as the rate in one of Optax's schedules.
        else:
            yield "type", type(value)
            yield from sorted(_fields(value).items())

    def _function_parts(self, function: types.FunctionType) -> Iterator[tuple[str, Any]]:
        yield "defaults", (function.__defaults__, function.__kwdefaults__)
        yield from _closure(function)
        if (module := function.__globals__["__name__"]) != "__main__":
            yield "code", _code_in(module, function.__code__.co_qualname, function)
            return
        text, written = _source(function)
        self.written |= written
        yield "code", text
        for name, *attributes in sorted(modules.chains(function.__code__)):
            if name in function.__globals__:
                value = function.__globals__[name]
                while attributes and attributes[0] in _fields(value):
                    name += f".{attributes[0]}"
                    value = getattr(value, attributes.pop(0))
                yield f"global.{name}", value


def _is_users(module: str) -> bool:
    return module == "__main__" or bool(module) and modules.is_users(module, "__main__")


@functools.cache  # By the loaded object, as its file may be edited while it is in use.
def _code_in(module: str, qualified_name: str, loaded: object) -> list[str]:
    """Returns the code of something in a module of the user's, or nothing for a library's."""
    name = qualified_name.partition(".")[0]
    return modules.Source("__main__").code([(module, (name,) if name.isidentifier() else ())])


def _fields(value: Any) -> dict[str, Any]:
    """Returns the values in a record. Any other object of a library's is known only by its type."""
    kind = type(value)
    if inspect.ismodule(value):
        return vars(value) if _is_users(value.__name__) else {}
    if kind.__name__.endswith("ConfigDict"):
        return dict(value.items())
    if dataclasses.is_dataclass(kind) and not kind.__name__.startswith("_"):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(kind)}
    if isinstance(value, _RECORDS) or _is_users(kind.__module__):
        return getattr(value, "__dict__", {})
    return {}


def _wrapped(value: Any) -> list[Any]:
    return [inner for name in _WRAPPED if callable(inner := getattr(value, name, None))]


def _closure(function: Any) -> Iterator[tuple[str, Any]]:
    for index, cell in enumerate(getattr(function, "__closure__", None) or ()):
        with contextlib.suppress(ValueError):  # The cell is empty.
            yield f"closure.{function.__code__.co_freevars[index]}", cell.cell_contents


def _class_members(kind: type) -> Iterator[tuple[str, Any]]:
    """Yields a class's methods and constants, without what Python and Flax add to it."""
    for name, member in sorted(vars(kind).items()):
        if name.startswith("__"):
            function = inspect.unwrap(member)
            if not inspect.isfunction(function) or function.__globals__["__name__"] != "__main__":
                continue
            if function.__code__.co_filename == "<string>" and name != "__call__":
                continue  # A dataclass has generated it.
        is_internal = type(member).__name__.startswith("_") and not _wrapped(member)
        if member is not None and not is_internal:
            yield f"member.{name}", member
    for name, field in getattr(kind, "__dataclass_fields__", {}).items():
        if field.default_factory is not dataclasses.MISSING:
            yield f"member.{name}", field.default_factory


@functools.cache  # A script may be edited while it runs.
def _source(function: types.FunctionType) -> tuple[str, set[str]]:
    """Returns a function's code as a text, and the names of what it writes to."""
    try:
        text = inspect.getsource(function.__code__)
        tree = ast.parse(f"if True:\n{text}" if text[0].isspace() else text)
    except (OSError, SyntaxError):  # It was typed at a prompt, or is a lambda inside a statement.
        return ascii(_bytecode(function.__code__)), set()
    modules.strip_prose(tree)
    changed: list[ast.expr] = []
    written: set[str] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Global | ast.Nonlocal):
            written.update(node.names)
        elif isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load):
            changed.append(node.value)
        elif isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load):
            changed.append(node)
        elif isinstance(node, ast.Attribute) and node.attr in _MUTATORS:
            changed.append(node.value)
    for target in changed:
        while isinstance(target, ast.Subscript):
            target = target.value
        written.add(getattr(target, "id", None) or getattr(target, "attr", None) or "?")
    return ascii(modules.outline(tree)), written


def _bytecode(code: Any) -> Any:
    if not inspect.iscode(code):
        return sorted(map(ascii, code)) if isinstance(code, frozenset) else code
    return code.co_code, code.co_names, [_bytecode(constant) for constant in code.co_consts]
