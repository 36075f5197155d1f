"""Follows paths such as `en.caption`, with which the field flags reach into nested records."""

import ast
import functools
import json
import re
import warnings
from collections.abc import Iterator
from typing import Any

_QUOTED = r"""(?:'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+")"""
_PRINTED_TEXTS = re.compile(rf"\s*[\[({{]\s*(?:{_QUOTED}\s*+,?\s*+)++[\])}}]\s*|\s*\[\s*\]\s*")
_PRINTED_VALUE = re.compile(r"""\s*[\[({][^'"]*+['"]""")
_LONGEST_PRINTED = 10**6  # Characters. Python's parser takes a hundred bytes for each.
_DEEPEST = 6  # `leaves` follows this many steps,
_FIRST_ITEMS = 4  # and looks at this many items of a list.


@functools.lru_cache(maxsize=1024)
def field_name(name: str) -> str:
    """Normalises a field's name, so that `File Name` is `file_name`."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def opened(value: Any) -> Any:
    """Returns the list or record that JSON, Python or NumPy printed into a cell, or the value."""
    if not isinstance(value, str) or not (_PRINTED_VALUE.match(value) or value.strip() == "[]"):
        return list(value) if type(value) is tuple else value
    for parse in (json.loads, _python_value):
        try:
            return opened(parse(value))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return value


def _python_value(text: str) -> Any:
    if len(text) > _LONGEST_PRINTED:
        raise ValueError("too long")
    if _PRINTED_TEXTS.fullmatch(text):  # A set keeps its printed order.
        text = f"[{text.strip()[1:-1]}]"
    # NumPy prints no commas, and Python would join the neighbouring texts.
    item = rf"""({_QUOTED}|[\]}}])(\s*+(?=['"\[{{]))?|['"].*"""
    text = re.sub(item, lambda m: m[0] if m[2] is None else f"{m[1]},", text.strip())
    with warnings.catch_warnings(action="ignore"):  # Python warns of stray backslashes.
        return ast.literal_eval(text)


def items_of(value: Any) -> list[Any]:
    """Returns a list's items, a single value as the only item, and no items for None."""
    value = opened(value)
    return value if isinstance(value, list) else [] if value is None else [value]


def value_at(value: Any, path: str) -> Any:
    """Returns what a path leads to, or None.

    In a list, a step picks an item by its index, or the items in which `key=text` holds. Any other
    step is taken in every item.
    """
    if not path:
        return value
    value = opened(value)
    if isinstance(value, dict):
        for key in sorted(value, key=lambda key: -len(str(key))):  # A key may itself hold a dot.
            if f"{path}.".startswith(start := f"{field_name(str(key))}."):
                return value_at(value[key], path[len(start) :])
    if not isinstance(value, list):
        return None
    step, _, rest = path.partition(".")
    if re.fullmatch(r"_?\d{1,9}", step):
        index = int(step.replace("_", "-"))  # `field_name` has respelt the minus sign.
        return value_at(value[index], rest) if -len(value) <= index < len(value) else None
    if "=" in step:
        key, _, text = step.partition("=")
        value = [item for item in value if field_name(str(value_at(item, key))) == text]
        path = rest
    return [found for item in value for found in items_of(value_at(item, path))] or None


def leaves(record: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Yields the plain values in a record with their paths. Of a list it takes the first few."""
    record = opened(record)
    if not record or not isinstance(record, dict | list) or len(path) == _DEEPEST:
        yield ".".join(path), record
        return
    parts = record.items() if isinstance(record, dict) else enumerate(record[:_FIRST_ITEMS])
    for step, part in parts:
        yield from leaves(part, (*path, field_name(str(step))))
