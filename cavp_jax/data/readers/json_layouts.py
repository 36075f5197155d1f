"""Reads caption files in JSON and JSON Lines."""

import collections
import json
import re
from collections.abc import Iterator
from typing import Any

from cavp_jax import files
from cavp_jax.data.readers import delimited, fields
from cavp_jax.data.readers.entries import Caption
from cavp_jax.data.readers.field_paths import field_name, value_at
from cavp_jax.data.readers.fields import SPLIT_NAMES, Choice, Hints, Part, Row, records_path
from cavp_jax.errors import UserError, abbreviate


def json_parts(text: str, path: object, hints: Hints) -> Iterator[Part]:
    """Reads one JSON document, or a record from each line."""
    if re.match(r"\s*\{[^\r\n]*\}[ \t]*[\r\n]\s*\{", text):
        lines = delimited.lines(text)
        yield Part(_json_line(f"{path}, line {number}", line) for number, line in lines)
    else:
        make_object = _unique_keys if hints.paths else _object_or_caption
        yield from _document(files.parse_json(text, path, make_object), f"{path},", hints)


def record_row(where: str, record: Any) -> Row:
    """Makes a row of a JSON or Parquet record."""
    if not isinstance(record, dict):
        return Row(where, {}, 'expected an object such as {"image": …, "caption": …}')
    return Row(where, {field_name(name): value for name, value in record.items()})


def _json_line(where: str, line: str) -> Row:
    try:
        return record_row(where, json.loads(line, object_pairs_hook=_unique_keys))
    except (ValueError, RecursionError) as error:
        return Row(where, {}, f"it is not valid JSON: {error}")


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    item = dict(pairs)
    if len(item) < len(pairs):  # All but the last value of the repeated key would be lost.
        ((repeated, _),) = collections.Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"an object has the key {repeated!r:.60} twice")
    return item


def _object_or_caption(pairs: list[tuple[str, Any]]) -> dict[str, Any] | Caption:
    """Builds a JSON object. Karpathy's sentences become Captions, which saves 1 GB on COCO."""
    item = _unique_keys(pairs)
    raw, tokens = item.get("raw"), item.get("tokens")
    has_tokens = isinstance(tokens, list) and all(type(token) is str for token in tokens)
    is_record = not item.keys().isdisjoint(("image", "filename", "file_name"))
    if has_tokens and isinstance(raw, str) and not is_record:
        return Caption(raw, " ".join(item["tokens"]))
    return item


def _list_rows(records: Any, place: str) -> Iterator[Row]:
    if not isinstance(records, list):
        raise UserError(f"{place}: expected a list. See docs/formats.md for the layouts.")
    return (record_row(f"{place}[{index}]", record) for index, record in enumerate(records))


def _document(document: Any, place: str, hints: Hints) -> Iterator[Part]:
    """Recognises a document's layout by its top-level keys. `place` says where it is."""
    if not isinstance(document, dict):
        yield Part(_list_rows(document, f"{place} record "))
        return
    top = {field_name(name): value for name, value in document.items() if value is not None}
    lists = [k for k, v in top.items() if isinstance(v, list) and v and isinstance(v[0], dict)]
    image_fields = fields.image_fields(list(top), hints)
    if records_path(hints) and isinstance(value_at(top, records_path(hints)), list):
        yield Part([Row(f"{place} {records_path(hints)}", top)])  # `with_paths` takes it apart.
    elif "images" in top or "annotations" in top:
        yield from _coco_or_karpathy(top, place, hints)
    elif splits := _split_keys(top, lists):
        if unknown := [name for name in lists if name not in splits]:
            raise UserError(
                f"{place} {abbreviate(unknown)}: unknown split. Use train, val or test."
            )
        for name in splits:
            parts = _document(top[name], f"{place} {name}", hints)
            yield from (part._replace(split=SPLIT_NAMES[name]) for part in parts)
    elif image_fields and (hints.paths or fields.caption_fields(list(top), hints)):
        yield Part(_record_or_columns(top, top[image_fields[0]], place))
    elif len(lists) == 1 and (
        hints.image_field or fields.image_fields([*map(field_name, top[lists[0]][0])], hints)
    ):
        yield Part(_list_rows(top[lists[0]], f"{place} {lists[0]}"))  # Such as {"data": [...]}.
    else:
        yield Part(_by_image(document, place))


def _split_keys(top: dict[str, Any], lists: list[str]) -> list[str]:
    """Returns the keys that are splits. `train` beside `bus` and `car` is an image or a class."""
    splits = [key for key in top if key in SPLIT_NAMES and isinstance(top[key], dict | list)]
    if len(splits) != 1 or splits[0] in lists:
        return splits
    alike = [key for key in top if type(top[key]) is type(top[splits[0]]) and key != "info"]
    return splits if alike == splits else []


def _coco_or_karpathy(top: dict[str, Any], place: str, hints: Hints) -> Iterator[Part]:
    images = list(_list_rows(top.get("images", []), f"{place} images"))
    names = {name for row in images[:100] for name in row.fields}
    if "sentences" in names and not (hints.image_field or hints.caption_fields):
        naming = ("cocoid", "filename") if "cocoid" in names else ("filename", "imgid")
        yield Part(_with_folders(images), Choice(naming, ("sentences",)))
    elif "annotations" not in top and (hints.paths or fields.caption_fields(sorted(names), hints)):
        yield Part(images)
    elif images and field_name(hints.image_field or "").partition(".")[0] in names:
        yield from _coco_by_field(images, top.get("annotations") or [], place, hints)
        return
    elif images:
        known = "id", "file_name", *fields.photo_fields(images[:100])
        yield Part(images, Choice(tuple(dict.fromkeys(known)), ()))
    if top.get("annotations"):
        yield Part(_list_rows(top["annotations"], f"{place} annotations"))


def _coco_by_field(images: list[Row], annotations: Any, place: str, hints: Hints) -> Iterator[Part]:
    """Reads COCO's layout when `--image-field` is a field of `images`, which annotations lack."""
    field = field_name(str(hints.image_field))
    yield Part(images, Choice((field,), ()))
    names = {str(row.fields.get("id")): value_at(row.fields, field) for row in images}
    rows = list(_list_rows(annotations, f"{place} annotations"))
    for row in rows:
        if name := names.get(str(row.fields.get("image_id"))):
            row.fields[field] = name
        elif field == "id" and "image_id" in row.fields:  # Its own `id` is no image's.
            row.fields[field] = row.fields["image_id"]
    if rows:
        yield Part(rows)


def _with_folders(images: list[Row]) -> Iterator[Row]:
    """Puts Karpathy's `filepath` before each `filename` that several images have."""
    counts = collections.Counter(str(row.fields.get("filename")) for row in images)
    for row in images:
        folder, name = row.fields.get("filepath"), row.fields.get("filename")
        if folder and name and counts[str(name)] > 1:
            row.fields["filename"] = f"{folder}/{name}"
        yield row


def _record_or_columns(top: dict[str, Any], images: Any, place: str) -> Iterator[Row]:
    """Reads a single record or, if `images` is a column, a table as pandas writes it."""
    if not isinstance(images, dict | list):
        yield Row(f"{place} the record", top)
        return
    columns = {
        name: cells if isinstance(cells, dict) else dict(enumerate(cells))
        for name, cells in top.items()
        if isinstance(cells, dict | list)
    }
    if len({*map(len, columns.values())}) > 1:
        raise UserError(
            f"{place} the columns {abbreviate(columns)} differ in length. Repair the file."
        )
    for index in images if isinstance(images, dict) else range(len(images)):
        yield Row(f"{place} row {index}", {k: cells.get(index) for k, cells in columns.items()})


def _by_image(document: dict[str, Any], place: str) -> Iterator[Row]:
    """Reads an object whose keys are images, and whose values are captions or records."""
    for image, content in document.items():
        for item in content if isinstance(content, list) and content else [content]:
            record = item if isinstance(item, dict) else {"caption": item}
            yield record_row(f"{place} image {image}", {"image": image} | record)
