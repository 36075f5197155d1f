"""A table: its rows, how each is trained, and any figures that it quotes."""

import dataclasses
import re
import runpy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from cavp_jax.config import Layer, config_file, flatten, make_config
from cavp_jax.errors import UserError

# The papers' data is recognised by its numbers of images, and its features' width.
COCO_SIZES = {"train": 113_287, "val": 5_000, "test": 5_000, "width": 2048}
STANFORD_SIZES = {"train": 14_575, "val": 2_487, "test": 2_489, "width": 4096}


class Departure(NamedTuple):
    """A field in which a config may leave its paper's method: see docs/departures.md."""

    field: str
    literal: Any  # The value that follows the paper to the letter.
    meaning: str  # What the other value does.
    needs: str = ""  # A field that must be on for this one to matter.


_DEPARTURES = (
    Departure("caag.residual", False, "CAAG's head corrects the primary logits", "caag.enabled"),
    Departure("scst.draft", "target", "CAAG's head trains on the greedy caption", "caag.enabled"),
    Departure(
        "scst.auxiliary_gains_only", False, "CAAG's head learns from gains only", "caag.enabled"
    ),
    Departure("model.word_context", "sentences", "words attend to earlier words, unlike Eq. 17"),
)
LITERAL = "_literal"  # After a row's name, this names its twin that has no departure.
TO_THE_LETTER = ", to the letter"  # After its title.


def departures(fields: Mapping[str, Any]) -> list[Departure]:
    """Returns the ways in which a config, given by dotted field, is not its paper's method."""
    return [
        departure
        for departure in _DEPARTURES
        if fields.get(departure.field, departure.literal) != departure.literal
        and fields.get(departure.needs, True)
    ]


class Row(NamedTuple):
    """A system in a table.

    Attributes:
        paper: The paper's figures for it, separated by spaces, with - for none.
        name: Its runs' `config.label`. A row with no name is only quoted, and cannot be trained.
        layers: What its config changes in the table's recipe, as `make_config` takes them.
        latex: The title as LaTeX, for that format. `title` is text, and is escaped.
    """

    title: str
    paper: str = ""
    name: str | None = None
    layers: Sequence[Layer] = ()
    latex: str = ""


@dataclasses.dataclass(frozen=True)
class Table:
    """Systems to train and to show side by side.

    Attributes:
        columns: Keys of the scores, separated by spaces. `CIDEr/c40` is from the COCO server.
        data: The sizes of the data that the paper's figures were measured on.
        note: Text to stand under the paper's figures.
        recipe: The settings that all rows share.
    """

    title: str
    columns: str
    rows: list[Row]
    data: dict[str, int] | None = None
    note: str = ""
    recipe: Layer = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        for row in self.rows:
            if (row.layers or row.name) and not re.fullmatch(r"[\w-]+", row.name or ""):
                raise UserError(f"The row {row.title} needs a name of letters, digits, _ and -.")
            if row.name and not (row.layers or self.recipe):
                raise UserError(
                    f"The row {row.name} needs its config: "
                    f"Row({row.title!r}, name={row.name!r}, layers=[...])."
                )
            if row.name and any(
                other.name == row.name and other.layers != row.layers for other in self.rows
            ):
                raise UserError(f"Two rows are named {row.name}. Give each a name of its own.")

    @property
    def names(self) -> list[str]:
        """The names of the rows that can be trained."""
        return list(dict.fromkeys(row.name for row in self.rows if row.name))

    def config(self, name: str = "") -> ConfigDict:
        """Returns the config of a row, or of its literal twin.

        Rows that are trained in one parent folder share their cross-entropy phase.
        """
        for row in self.rows:
            if row.name == name:
                names = {"label": name, "title": row.title, "xe.shared": True}
                return make_config(self.recipe, *row.layers, names)
        if name.removesuffix(LITERAL) in self.names:
            config = self.config(name.removesuffix(LITERAL))
            if literal := {field: value for field, value, *_ in departures(dict(flatten(config)))}:
                title = config.title + TO_THE_LETTER
                return make_config(config, literal, {"label": name, "title": title})
        raise UserError(
            "Name a row after a colon, as in TABLE:ROW, or train them all with TABLE:all. "
            f"Rows: {', '.join(self.names)}."
        )


def load_table(name: str) -> Table:
    """Returns the table that a config file defines, by the file's path or its bundled name."""
    table = runpy.run_path(str(config_file(name))).get("TABLE")
    if table is None:
        raise UserError(f"{name} is no table. Choose a config such as cavp_table3.")
    return table
