"""A run folder, which stands alone: its config, vocabulary, weights, logs and scores."""

import functools
import importlib.metadata
from typing import Any

from etils import epath
from jaxtyping import PyTree
from ml_collections import ConfigDict

import cavp_jax
from cavp_jax import files
from cavp_jax.config import stored_config
from cavp_jax.data.codec import Limits
from cavp_jax.data.dataset import Dataset
from cavp_jax.data.text import Vocabulary
from cavp_jax.errors import UserError
from cavp_jax.models.build import build_model
from cavp_jax.models.protocol import Model
from cavp_jax.runs.checkpoints import Checkpoints
from cavp_jax.settings import Data, Settings

FORMAT = 2
EDITION = 2  # Of the bundled configs: see editions.py.
MANIFEST = "run.json"


class Run:
    def __init__(self, folder: files.PathLike, config: ConfigDict | None = None) -> None:
        """`config` stands in for the stored one."""
        self.folder = epath.Path(folder)
        remedy = "Give a folder that `cavp-jax train` or `cavp-jax import` wrote."
        self.manifest = files.read_manifest(folder, MANIFEST, FORMAT, remedy)
        self.edition: int = self.manifest.get("edition", 1)
        self.features: dict[str, Any] = self.manifest["features"]
        self.config = config or stored_config(self.manifest["config"])
        self.settings = Settings.of(self.config)

    @classmethod
    def create(
        cls, folder: files.PathLike, config: ConfigDict, vocabulary: Vocabulary, **facts: Any
    ) -> "Run":
        """`facts` are `features`, as a dataset describes them, and `data`, which may be None."""
        packages = ("jax", "flax", "optax", "orbax-checkpoint", "numpy")
        versions = {name: importlib.metadata.version(name) for name in packages}
        versions["cavp-jax"] = cavp_jax.__version__
        manifest = {"format": FORMAT, "edition": EDITION, "config": config.to_dict()}
        manifest |= {"versions": versions} | facts
        files.write_json(epath.Path(folder) / "vocabulary.json", vocabulary.words)
        files.write_json(epath.Path(folder) / MANIFEST, manifest, indent=1)
        return cls(folder)

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(tuple(files.read_json(self.folder / "vocabulary.json")))

    @functools.cached_property
    def model(self) -> Model:
        return build_model(self.settings.model, self.settings.caag, len(self.vocabulary))

    @property
    def limits(self) -> Limits:
        return limits_for(self.model, self.settings.data)

    @functools.cached_property
    def last(self) -> Checkpoints:
        """The whole training state, for resuming."""
        return Checkpoints(self.folder / "checkpoints" / "last")

    @functools.cached_property
    def best(self) -> dict[str, Checkpoints]:
        """The weights with the best validation score, by phase."""
        return {p: Checkpoints(self.folder / "checkpoints" / f"best_{p}") for p in ("xe", "scst")}

    @property
    def has_weights(self) -> bool:
        return any(kept.numbers() for kept in (self.last, *self.best.values()))

    @property
    def final_phase(self) -> str:
        return "scst" if self.best["scst"].numbers() else "xe"

    def validation_score(self, phase: str) -> float | None:
        """Of a phase's best weights, if it has any and there was validation data."""
        numbers = self.best[phase].numbers()
        return self.best[phase].notes(numbers[-1]).get("val_cider") if numbers else None

    @property
    def default_phase(self) -> str:
        """The phase that validated best. Runs of the first edition keep to their last phase."""
        if self.edition > 1:
            xe, scst = self.validation_score("xe"), self.validation_score("scst")
            if xe is not None and scst is not None and xe > scst:
                return "xe"
        return self.final_phase

    def phase_of(self, which: str | None) -> str:
        """The phase that trained the weights of this name."""
        return self.final_phase if which == "last" else which or self.default_phase

    def decoding_model(self, which: str | None = None) -> Model:
        """The model, without CAAG's auxiliary head if these weights have not trained it."""
        phase = self.phase_of(which)
        if self.settings.caag.enabled and phase == "xe" and not self.settings.xe.auxiliary_weight:
            return self.model.clone(mix=0.0)
        return self.model

    def variables(self, which: str | None = None) -> PyTree:
        """The best weights of `xe` or `scst`, or the `last`. By default, the better phase's."""
        which = which or self.default_phase
        if which not in ("xe", "scst", "last"):
            raise UserError(f"There are no weights called {which!r}. Choose xe, scst or last.")
        found = (self.last if which == "last" else self.best[which]).latest()
        if found is None:
            raise UserError(
                f"{self.folder} has no {which} weights yet. Train it for an epoch first."
            )
        arrays = found.arrays
        return {
            "params": arrays.get("average") or arrays["params"],
            "statistics": arrays["statistics"],
        }

    def dataset(self, folder: files.PathLike | None = None) -> Dataset:
        """The data that the run was trained on, or other data with features of the same kind."""
        folder = folder or self._training_data()
        dataset = Dataset(folder)
        self.check_features(dataset.features["width"], dataset.features["boxes"], folder)
        self.check_source(dataset.features, folder)
        return dataset

    def _training_data(self) -> epath.Path:
        data = self.manifest["data"]
        folder = data and epath.Path(data["dir"])
        if folder and not files.is_remote(folder):
            folder = self.folder / folder  # An absolute path replaces the run's.
        if not folder or not folder.exists():
            where = f" at {folder}" if folder else ""
            raise UserError(f"{self.folder} has no data{where}. Give prepared data with --data.")
        return folder

    def check_features(self, width: int, boxes: bool, where: object) -> None:
        if width != self.features["width"]:
            raise UserError(
                f"{where}: the features are {width} wide, but {self.folder} takes "
                f"{self.features['width']}. Use features from the extractor that it was trained on."
            )
        check_boxes(self.model, boxes, where)

    def check_source(self, features: dict[str, Any], where: object) -> None:
        ours, theirs = self.features.get("source"), features.get("source")
        if ours and theirs and ours != theirs:
            raise UserError(
                f"{where} has {theirs['regions']} regions from {theirs['backbone']}, and "
                f"{self.folder} takes {ours['regions']} from {ours['backbone']}. Prepare the data "
                "with the run's --backbone, --grid and --regions."
            )

    def export(self, out: files.PathLike, which: str | None = None) -> None:
        """A run with one set of weights, and no path to its data."""
        variables, data = self.variables(which), self.manifest["data"]
        config = stored_config(self.config, {"data.dir": "", "init_from": ""})
        facts = {"features": self.features, "data": data and data | {"dir": "data"}}
        with files.new_folder(out) as folder:
            copy = Run.create(folder, config, self.vocabulary, exported=True, **facts)
            best = copy.best[self.phase_of(which)]
            best.save(0, variables, {})
            best.wait()


def limits_for(model: Model, data: Data) -> Limits:
    return Limits(data.max_words, data.max_sentences if model.writes_paragraphs else 0)


def check_boxes(model: Model, boxes: bool, where: object) -> None:
    if model.reads_boxes and not boxes:
        raise UserError(
            f"{where}: the model reads each region's box, and boxes are missing. Give features "
            "with boxes and image sizes (docs/data.md), or train with --config.model.boxes=false."
        )
