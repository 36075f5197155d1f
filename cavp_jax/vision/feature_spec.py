"""How features are made from a photograph. Data and runs store this, as `features.source`."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from cavp_jax import plugins
from cavp_jax.data.features import Damaged, Features
from cavp_jax.data.objects import OBJECTS
from cavp_jax.errors import UserError, abbreviate
from cavp_jax.settings import Data
from cavp_jax.vision import resizing
from cavp_jax.vision.plugin import Backbone, is_plugin


class Pretrained(NamedTuple):
    """What is known of a published backbone before it is downloaded."""

    network: str  # dinov2, siglip, smolvlm or detr.
    revision: str  # On the Hugging Face Hub. It is pinned so that a run's features never change.
    megabytes: int  # Of the download.
    resize: str  # The method in resizing.py that its preprocessor_config.json describes.
    pixels: int  # Along a side of its input; for a detector, the shorter side.
    width: int
    patches: int = 0  # Along a side; 0 for a detector.
    title: str = ""  # If it has a text tower, what that tower's score is named after.


DINOV2 = "facebook/dinov2-small"
BACKBONES = {
    DINOV2: Pretrained(
        "dinov2", "ed25f3a31f01632728cabb09d1542f84ab7b0056", 88, "centre-crop", 224, 384, 16
    ),
    "facebook/detr-resnet-50": Pretrained(
        "detr", "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b", 167, "shorter-side", 800, 256
    ),
    "google/siglip-base-patch16-224": Pretrained(
        "siglip", "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed", 813, "bicubic", 224, 768, 14, "SigLIP"
    ),
    "google/siglip2-base-patch16-256": Pretrained(
        "siglip",
        "3f9f96cb90da5dbc758b01813f2f6f1aee24c1ab",
        1501,
        "bilinear",
        256,
        768,
        16,
        "SigLIP2",
    ),
    "google/siglip2-large-patch16-256": Pretrained(
        "siglip",
        "787800c8990e6f058423089178e718139608408c",
        3526,
        "bilinear",
        256,
        1024,
        16,
        "SigLIP2L",
    ),
    "HuggingFaceTB/SmolVLM-256M-Instruct": Pretrained(
        "smolvlm", "d039ab0d4b9311b617e8ffec1d06c8464364aeb3", 513, "one-tile", 512, 576, 32
    ),
    "HuggingFaceTB/SmolVLM-500M-Instruct": Pretrained(
        "smolvlm", "753c1752602b5e739af7a7fa6947a635051897a3", 1015, "one-tile", 512, 960, 32
    ),
}
UNCROPPED = "dinov2-uncropped"  # DINOv2 on the whole photograph, squeezed to a square.
_QUERIES = 100
_SMOLVLM_GRID = 8


@dataclasses.dataclass(frozen=True)
class FeatureSpec:
    """A backbone with all the settings that decide its features."""

    backbone: str
    revision: str  # For a plug-in, the values of its fields, as JSON.
    grid: int  # Cells along a side; 0 for a detector or a plug-in.
    regions: int
    resize: str = ""  # A method in resizing.py. A plug-in does its own resizing.
    code: str = ""  # The digest of a plug-in's source, where it was recorded.

    @classmethod
    def of(cls, name: str, grid: int | None = None, regions: int | None = None) -> "FeatureSpec":
        """Returns the spec that the flags --backbone, --grid and --regions describe.

        `name` is a backbone's name on the Hub, the start of its last part (such as detr), or a
        plug-in's dotted name.
        """
        if is_plugin(name):
            given = {"grid": grid, "regions": regions}
            values = {field: value for field, value in given.items() if value is not None}
            if unknown := values.keys() - plugins.fields(_plugin_class(name)).keys():
                raise UserError(f"{name} has no field {unknown.pop()}. Leave that flag out.")
            return cls.of_plugin(name, values)
        if name.lower() == UNCROPPED:
            return dataclasses.replace(cls.of(DINOV2, grid, regions), resize="bicubic")
        backbone = _hub_name(name)
        facts = BACKBONES[backbone]
        if facts.network == "smolvlm":
            if grid not in (None, _SMOLVLM_GRID) or regions is not None:
                raise UserError(f"{backbone} has one grid, of 8. Leave out --grid and --regions.")
            return cls(backbone, facts.revision, _SMOLVLM_GRID, _SMOLVLM_GRID**2, facts.resize)
        if facts.patches:
            grid = 4 if grid is None else grid
            if regions is not None or not 1 <= grid <= facts.patches:
                raise UserError(
                    f"{backbone} takes a --grid of 1 to {facts.patches}, and no --regions."
                )
            return cls(backbone, facts.revision, grid, 1 + grid**2, facts.resize)
        regions = 36 if regions is None else regions
        if grid is not None or not 1 <= regions <= _QUERIES:
            raise UserError(f"{backbone} takes 1 to {_QUERIES} --regions, and no --grid.")
        return cls(backbone, facts.revision, 0, regions, facts.resize)

    @classmethod
    def of_plugin(cls, name: str, values: Mapping[str, Any]) -> "FeatureSpec":
        """Returns a plug-in's spec. `values` replace the defaults of the fields that they name."""
        defaults = plugins.fields(_plugin_class(name))
        fields = {field: values.get(field, default) for field, default in defaults.items()}
        spec = cls(name, json.dumps(fields, sort_keys=True), 0, 0, code=plugins.source_digest(name))
        return dataclasses.replace(spec, regions=spec.plugin().shape[0])

    @classmethod
    def chosen(cls, data: Data, regions: int | None = None) -> "FeatureSpec":
        """Returns the spec that `config.data` asks for. Only a detector uses `regions`."""
        if is_plugin(data.backbone):
            values = data.to_dict()
            if not data.grid:
                del values["grid"]
            return cls.of_plugin(data.backbone, values)
        is_detector = not cls.of(data.backbone).grid
        return cls.of(data.backbone, data.grid or None, regions if is_detector else None)

    @classmethod
    def stored(cls, source: dict[str, Any] | None, run: object) -> "FeatureSpec":
        """Reads a stored `features.source`. `run` names its owner in errors."""
        if not source:
            raise UserError(
                f"{run} cannot take photographs: it was trained on feature files, and does not "
                "know how they were made. Give such features with --features, or train on data "
                "prepared with --images."
            )
        if source["backbone"] == OBJECTS:
            raise UserError(
                f"{run} was trained on objects, so it takes neither photographs nor a backbone's "
                "features. Give --objects."
            )
        fields: dict[str, Any] = {"code": ""} | source
        is_known = fields.keys() == {field.name for field in dataclasses.fields(cls)} and (
            is_plugin(fields["backbone"])
            or (fields["backbone"] in BACKBONES and fields["resize"] in resizing.METHODS)
        )
        if not is_known:
            raise UserError(
                f"{run} takes features that this release cannot make. Upgrade cavp-jax."
            )
        return cls(**fields)

    def to_dict(self) -> dict[str, Any]:
        """Returns the `features.source` to store."""
        source = dataclasses.asdict(self)
        if not self.code:
            del source["code"]
        return source

    def for_files(self, item: Features) -> "FeatureSpec":
        """Returns the spec of feature files: uncropped, if their cells reach the image's corner."""
        if self.resize == "centre-crop" and item.boxes is not None and 0 in item.boxes[1:]:
            return dataclasses.replace(self, resize="bicubic")
        return self

    @property
    def facts(self) -> Pretrained:
        return BACKBONES[self.backbone]

    @property
    def is_edited(self) -> bool:
        """Whether it is a plug-in whose code has changed since this spec was recorded."""
        return bool(self.code) and self.code != plugins.source_digest(self._class_name)

    @property
    def _class_name(self) -> str:
        return plugins.class_of_digest(self.backbone, "data.backbone", self.code)

    @property
    def is_multilingual(self) -> bool:
        """Whether its text tower reads other languages than English."""
        return self.facts.title.startswith("SigLIP2")

    @property
    def width(self) -> int:
        return self.plugin().shape[1] if is_plugin(self.backbone) else self.facts.width

    def plugin(self) -> Backbone:
        """Builds the user's backbone, with the values of its fields."""
        kind = _plugin_class(self._class_name)
        values = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in json.loads(self.revision).items()
            if name in plugins.fields(kind)  # It may have lost a field since.
        }
        return kind(**values)

    def checked(self, item: Features | Damaged) -> Features | Damaged:
        """Returns an item from a feature file, unless this backbone cannot have made its shape."""
        if isinstance(item, Features) and item.values.shape != (self.regions, self.width):
            raise UserError(
                f"{item.where} is shaped {item.values.shape}, and {self.backbone} gives "
                f"{(self.regions, self.width)}. Check --backbone, --grid and --regions."
            )
        return item


def has_text_tower(features: Mapping[str, Any]) -> bool:
    """Returns whether a run's or a dataset's `features` are known to be a SigLIP's."""
    backbone = (features.get("source") or {}).get("backbone")
    return backbone in BACKBONES and BACKBONES[backbone].network == "siglip"


def source_difference(ours: dict[str, Any] | None, theirs: dict[str, Any] | None) -> str:
    """Says how two stored `features.source` differ. It is empty if they are not known to."""
    if not ours or not theirs:
        return ""
    if ours["backbone"] == theirs["backbone"] == OBJECTS and (
        odd := {*ours["categories"]} ^ {*theirs["categories"]}
    ):
        return f"only one of them has the categories {abbreviate(sorted(odd))}"
    for field, value in ours.items():
        if field != "category_ids" and theirs.get(field, value) != value:
            return f"{field} is {value!r} in one and {theirs[field]!r} in the other"
    return ""


def _hub_name(name: str) -> str:
    """Returns the backbone that has this name on the Hub, or whose last part starts with it."""
    wanted = name.lower()
    found = [
        known
        for known in BACKBONES
        if known.lower() == wanted or known.lower().split("/")[1].startswith(wanted)
    ]
    if len({BACKBONES[known].network for known in found}) != 1:
        raise UserError(
            f"There is no backbone {name}. Choose from {', '.join(BACKBONES)} and {UNCROPPED}, or "
            "write a plug-in (docs/extending.md)."
        )
    return found[0]  # Of one network's sizes, the first listed: siglip2 is the base model.


def _plugin_class(name: str) -> type[Backbone]:
    found = plugins.load_class(name, "data.backbone", Backbone)
    for member in ("shape", "__call__"):
        if getattr(found, member) is getattr(Backbone, member):
            raise UserError(f"{name} lacks {member}. docs/extending.md describes a backbone.")
    return found
