"""Reads COCO's detection format: files of annotations, and a detector's lists of results."""

import collections
import dataclasses
import logging
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from cavp_jax import files
from cavp_jax.data.features import Damaged, Features, digest_of
from cavp_jax.data.names import Name, NameIndex, distinct_keys, name_of
from cavp_jax.data.objects import MAX_CATEGORIES, Categories
from cavp_jax.data.readers.entries import Entry
from cavp_jax.data.readers.matching import Images
from cavp_jax.errors import UserError, abbreviate

log = logging.getLogger(__name__)

Size = tuple[float, float]  # Width, height.
_NUMBERS = {int, float}
_IDS = (int, str)
_NO_QUOTES = "Check the file; numbers take no quotes."


class ObjectHints(NamedTuple):
    """The values of the flags for reading objects."""

    image_info: Sequence[files.PathLike] = ()  # Files to take only images and categories from.
    min_score: float = 0.5
    corners: bool = False  # A box is x1, y1, x2, y2, and not COCO's x, y, width, height.


class _Record(NamedTuple):
    """What is kept of an annotation or a result. It has not been checked."""

    image_id: Any
    category_id: Any
    bbox: Any
    score: Any
    iscrowd: Any


class _File(NamedTuple):
    path: files.PathLike
    images: list[dict[str, Any]]
    categories: dict[int, str]  # Names by id.
    records: list[_Record]


@dataclasses.dataclass(slots=True)
class Scene:
    """An image and its objects."""

    id: Name
    file: Name | None
    size: Size | None
    path: files.PathLike  # The file that has its objects or, if none has, that lists it.
    is_taken: bool = False  # That file has objects, so no other may give it any.
    # Each is its category's index, and its x1, y1, x2, y2 in pixels.
    objects: list[tuple[float, ...]] = dataclasses.field(default_factory=list)

    @property
    def name(self) -> Name:
        return self.file or self.id


class Objects(NamedTuple):
    """All that some files hold."""

    scenes: list[Scene]
    categories: Categories

    def features(self) -> Iterator[Features]:
        """Yields each image's regions."""
        keys = distinct_keys([scene.name for scene in self.scenes])
        return map(self.features_of, self.scenes, keys)

    def named(self, names: Iterable[str]) -> list[Scene]:
        """Returns the images with these paths or file names or, failing that, these ids."""
        by_name = NameIndex[Scene]()
        by_name.update((scene.name, scene) for scene in self.scenes)
        found = []
        for text in names:
            name = name_of(text)
            same = [scene for _, scene in by_name.closest(name, any_folder=True)]
            same = same or [scene for scene in self.scenes if scene.id == name]
            if len(same) != 1:
                choices = abbreviate(scene.name for scene in same or self.scenes)
                raise UserError(f"{text} is not exactly one of the objects' images: {choices}.")
            found += same
        return found

    def joined(
        self, entries: Mapping[str, Entry], match_by: str | None = None
    ) -> Iterator[Features | Damaged]:
        """Yields the regions of the captions' images, in their order, and names the others."""
        by_key: dict[str, Scene] = {}
        for scene, key in zip(self.scenes, self.keys_in(entries, match_by), strict=True):
            if not key:
                yield Damaged(scene.name.stem, str(scene.name), "", "objects with no captions")
            elif (other := by_key.setdefault(key, scene)) is not scene:
                raise UserError(
                    f"Image {key} is both {other.name} in {other.path} and {scene.name} in "
                    f"{scene.path}. Keep one."
                )
        unsized = {key: scene for key, scene in by_key.items() if not scene.size}
        for key, scene in unsized.items():
            scene.size = entries[key].size
        _check_boxes(unsized.values())
        yield from (self.features_of(by_key[key], key) for key in entries if key in by_key)

    def keys_in(self, entries: Mapping[str, Entry], match_by: str | None) -> list[str | None]:
        """Finds each scene among the entries: by file name if both have one, or else by id."""
        images = Images(entries, match_by)
        by_name = images.find_all([scene.name for scene in self.scenes], "--objects")
        if match_by in ("file", "name") or (not match_by and all(e.file for e in entries.values())):
            return by_name
        by_id = images.find_all([scene.id for scene in self.scenes], "--objects")
        if match_by == "id" or not any(by_name):
            return by_id
        for scene, named, numbered in zip(self.scenes, by_name, by_id, strict=True):
            if numbered not in (None, named):
                raise UserError(
                    f"{scene.path} can be read in two ways. The captions' image {numbered} may be "
                    f"the one with that id, {scene.name}, or a file of that name. Choose with "
                    "--match-by file or --match-by id."
                )
        return by_name

    def features_of(self, scene: Scene, key: str, size: Size | None = None) -> Features:
        """Returns an image's regions. `size` is used if the files give none."""
        size = scene.size or size
        where = f"{scene.path}, image {key}"
        if scene.objects and not size:
            raise UserError(
                f"{where}: its boxes are in pixels, and its size is not known. With --image-info, "
                "give a COCO file whose `images` have an id, a width and a height."
            )
        objects = np.array(scene.objects, float).reshape(-1, 5)
        fractions = (objects[:, 1:] / (2 * (size or (1, 1)))).clip(0, 1)
        values, boxes = self.categories.regions(objects[:, 0].astype(int), fractions)
        # Different images often have the same objects, or none, so the name tells them apart.
        digest = digest_of(ascii(key).encode() + values.tobytes())
        return Features(key, where, values, boxes, size, scene.name, digest)


def read_objects(
    paths: Iterable[files.PathLike],
    hints: ObjectHints | None = None,
    known: Categories | None = None,
) -> Objects:
    """Reads files of objects, without the crowds and the results that score too little.

    Args:
        paths: Files of annotations, and lists of results. Results take their images and categories
            from the files that have those and no objects.
        hints: How to read them.
        known: A run's categories, which then are the only ones allowed.
    """
    hints = hints or ObjectHints()
    given = [_read_file(path) for path in paths]
    given += [_read_file(path, with_objects=False) for path in hints.image_info]
    categories = known or _all_categories(given)
    scenes: dict[Name, Scene] = {}
    listed = [_list_images(file, scenes) for file in given]
    left_out = collections.Counter[str]()
    for file, by_id in zip(given, listed, strict=True):
        if not file.records:
            continue
        if not by_id:
            by_id = _images_of_results(file, listed, scenes)
        names = file.categories or _names_for_results(given, categories, file.path)
        left_out += _add_objects(file, by_id, names, categories, hints)
    if not scenes:
        raise UserError(f"{abbreviate(file.path for file in given)}: there is no image. Check it.")
    found = list(scenes.values())
    _check_boxes(found)
    total = sum(len(scene.objects) for scene in found)
    if not total and not known:
        raise UserError(
            f"{abbreviate(file.path for file in given)}: there is no object that is no crowd and "
            f"scores {hints.min_score} or more. Check the files, and --min-score."
        )
    empty = sum(not scene.objects for scene in found)
    notes = "".join(f" Left out {count:,} {kind}." for kind, count in left_out.items())
    log.info(f"Read {total:,} objects in {len(found):,} images; {empty:,} have none.{notes}")
    return Objects(found, categories)


def _slim(pairs: list[tuple[str, Any]]) -> Any:
    """Builds a JSON object. An annotation loses its outline at once, which saves 2 GB on COCO."""
    item = dict(pairs)
    for name in ("id", "image_id", "category_id"):
        if type(value := item.get(name)) is float and value.is_integer():
            item[name] = int(value)  # A detector's tensor gives 18.0.
    if "bbox" not in item:
        return item
    get = item.get
    return _Record(get("image_id"), get("category_id"), get("bbox"), get("score"), get("iscrowd"))


def _read_file(path: files.PathLike, with_objects: bool = True) -> _File:
    document = files.parse_json(files.read_text(path), path, _slim)
    if isinstance(document, list) and with_objects:
        document = {"annotations": document}
    sections = ("images", "categories", "annotations")
    if not isinstance(document, dict) or document.keys().isdisjoint(sections):
        raise UserError(
            f"{path} is not in COCO's detection format, with `images`, `annotations` and "
            "`categories`. docs/data.md describes it."
        )

    def section(name: str, is_valid: Any, fields: str) -> list:
        items = document.get(name) or []
        if not isinstance(items, list):
            raise UserError(f"{path}: `{name}` must be a list. Repair the file.")
        for index, item in enumerate(items):
            if not is_valid(item):
                raise UserError(f"{path}, {name}[{index}]: expected {fields}. {_NO_QUOTES}")
        return items

    images = section("images", _is_image, "an id and, if any, a width and a height above 0")
    kinds = section("categories", _is_category, "a whole number as the id, and a name")
    names = {kind["id"]: kind["name"].strip() for kind in kinds}
    if len(names) < len(kinds):
        raise UserError(f"{path}: two categories have the same id. Repair the file.")
    fields = "an image_id, a whole category_id, a bbox of four numbers and, if any, a numeric score"
    records = section("annotations", _is_object, fields) if with_objects else []
    return _File(path, images, names, records)


def _is_image(item: Any) -> bool:
    if not isinstance(item, dict) or type(item.get("id")) not in _IDS:
        return False
    sides: tuple[Any, Any] = item.get("width"), item.get("height")
    return sides == (None, None) or all(type(x) in _NUMBERS and 0 < x < 2**31 for x in sides)


def _is_category(item: Any) -> bool:
    name = item.get("name") if isinstance(item, dict) else None
    return isinstance(name, str) and bool(name.strip()) and type(item.get("id")) is int


def _is_object(item: Any) -> bool:
    return (
        isinstance(item, _Record)
        and type(item.image_id) in _IDS
        and type(item.category_id) is int
        and type(item.bbox) is list
        and len(item.bbox) == 4
        and all(type(x) in _NUMBERS and abs(x) < 2**31 for x in item.bbox)
        and (item.score is None or (type(item.score) in _NUMBERS and abs(item.score) < math.inf))
        and item.iscrowd in (None, 0, 1)
    )


def _all_categories(given: Sequence[_File]) -> Categories:
    """Returns the files' categories, in order of id. If no file has names, the ids serve."""
    named = {pair for file in given for pair in file.categories.items()}
    if not named:
        used = {record.category_id for file in given for record in file.records}
        named = {(number, f"category {number}") for number in used}
    ids: dict[str, int] = {}
    for number, name in sorted(named):
        ids.setdefault(name, number)
    if len(ids) > MAX_CATEGORIES:
        raise UserError(f"{len(ids):,} categories are over the limit of {MAX_CATEGORIES:,}.")
    return Categories(tuple(ids), tuple(ids.values()))


def _names_for_results(
    given: Sequence[_File], categories: Categories, path: files.PathLike
) -> dict[int, str]:
    """Returns what the category ids mean in a file that does not say."""
    pairs = {pair for file in given for pair in file.categories.items()}
    pairs = pairs or set(zip(categories.ids, categories.names, strict=True))
    if len(dict(pairs)) < len(pairs):
        raise UserError(
            f"{path} has no `categories`, and an id stands for several elsewhere. Give the one "
            "file that its ids refer to, with --image-info."
        )
    return dict(pairs)


def _list_images(file: _File, scenes: dict[Name, Scene]) -> dict[str, Scene]:
    """Adds a file's `images` to `scenes`, and returns them by id."""
    by_id: dict[str, Scene] = {}
    for image in file.images:
        number = str(image["id"])
        if number in by_id:
            raise UserError(f"{file.path}: two images have the id {number}. Repair the file.")
        photo = name_of(str(image["file_name"])) if image.get("file_name") else None
        size = (image["width"], image["height"]) if image.get("width") else None
        scene = Scene(name_of(number), photo, size, file.path)
        scene = by_id[number] = scenes.setdefault(scene.name, scene)
        scene.size = scene.size or size
        if file.records:
            _take(scene, file.path)
    return by_id


def _images_of_results(
    file: _File, listed: Sequence[Mapping[str, Scene]], scenes: dict[Name, Scene]
) -> dict[str, Scene]:
    """Returns the images of a file that lists none, by id, and adds the new ones to `scenes`."""
    by_id = {}
    for number in dict.fromkeys(str(record.image_id) for record in file.records):
        found = {images[number].name: images[number] for images in listed if number in images}
        if len(found) > 1:
            raise UserError(
                f"{file.path}: image {number} could be any of {abbreviate(found)}. Give only the "
                "file that its ids refer to."
            )
        new = Scene(name_of(number), None, None, file.path)
        by_id[number] = found.popitem()[1] if found else scenes.setdefault(new.name, new)
        _take(by_id[number], file.path)
    return by_id


def _take(scene: Scene, path: files.PathLike) -> None:
    """Makes a file the only one to give an image objects, so that results never join the truth."""
    if scene.is_taken:
        raise UserError(
            f"The objects of image {scene.name} are in both {scene.path} and {path}. Keep one. To "
            "take only image sizes and category names from a file, give it with --image-info."
        )
    scene.path, scene.is_taken = path, True


def _add_objects(
    file: _File,
    by_id: Mapping[str, Scene],
    names: Mapping[int, str],
    categories: Categories,
    hints: ObjectHints,
) -> collections.Counter[str]:
    """Gives the images a file's objects, and counts those that are left out."""
    columns = {name: column for column, name in enumerate(categories.names)}
    left_out = collections.Counter[str]()
    for index, (image_id, category_id, box, score, is_crowd) in enumerate(file.records):
        if is_crowd:
            left_out["crowds"] += 1
            continue
        if score is not None and score < hints.min_score:
            left_out[f"results that score under {hints.min_score}"] += 1
            continue
        x1, y1, x2, y2 = box if hints.corners else (*box[:2], box[0] + box[2], box[1] + box[3])
        scene, name = by_id.get(str(image_id)), names.get(category_id)
        if not scene:
            problem = f"`images` has no id {image_id!r}. Repair the file."
        elif x2 < x1 or y2 < y1:
            problem = f"the box {box} has a negative side. Check it, and --box-format."
        elif name not in columns:
            problem = _unknown(category_id, name, names, categories)
        else:
            scene.objects.append((columns[name], x1, y1, x2, y2))
            continue
        raise UserError(f"{file.path}, annotations[{index}]: {problem}")
    return left_out


def _unknown(number: int, name: str | None, names: Mapping[int, str], known: Categories) -> str:
    if name is not None:
        return (
            f"{known.owner} does not know the category {name!r}. It knows "
            f"{abbreviate(known.names)}; its run.json lists them. Rename or remove these objects, "
            "or train on data that has them."
        )
    examples = abbreviate((f"{key} is {names[key]}" for key in sorted(names)), 3)
    return (
        f"no known category has the id {number} ({examples}). With --image-info, give a COCO file "
        "whose `categories` are the detector's."
    )


def _check_boxes(scenes: Iterable[Scene]) -> None:
    """Refuses a file whose boxes cannot be pixels of its images. A few may overhang an edge."""
    counts = collections.defaultdict[Any, collections.Counter[str]](collections.Counter)
    for scene in scenes:
        width, height = scene.size or (math.inf, math.inf)
        count = counts[scene.path]
        for *_, x2, y2 in scene.objects:
            count["all"] += 1
            if x2 > 1.1 * width or y2 > 1.1 * height:
                count["outside"] += 1
            elif x2 <= 2 < width and y2 <= 2 < height:
                count["tiny"] += 1
    for path, count in counts.items():
        if count["tiny"] == count["all"] > 0:
            raise UserError(f"{path}: its boxes look like fractions of the image. Give pixels.")
        if count["outside"] > count["all"] / 10:
            raise UserError(
                f"{path}: {count['outside']:,} of its {count['all']:,} boxes reach far outside "
                "their images. Check the images' sizes or, if the boxes are corners, give "
                "--box-format xyxy."
            )
