"""A table filled in from a folder of runs."""

import collections
import math
from collections.abc import Iterator

from cavp_jax import files, plugins
from cavp_jax.errors import UserError
from cavp_jax.runs.run import Run
from cavp_jax.settings import Settings
from cavp_jax.tables import systems
from cavp_jax.tables.definition import LITERAL, Row, Table, departures
from cavp_jax.tables.formats import Sheet, mean_and_deviation
from cavp_jax.tables.rescoring import Scorer
from cavp_jax.tables.systems import System, Trial

# Every other column is a score, which is shown times 100.
_SCALES = {"parameters": 1e-6, "train_hours": 1, "test_ms": 1, "Words": 1, "Sentences": 1}
_TITLES = {
    "parameters": "Parameters (M)",
    "train_hours": "Training (h)",
    "test_ms": "Test (ms/image)",
}
_SERVER_SCORES = "scores/server.json"


def fill_from_runs(table: Table, folder: files.PathLike) -> list[Sheet]:
    """Returns the table with the runs under a folder in it, once for each set of data."""
    return [_fill(table, runs) for runs in _runs_by_data(table, folder)]


def compare_rows(table: Table, folder: files.PathLike, first: str, second: str) -> list[Sheet]:
    """Returns the first row's scores minus the second's, on each set of data that has both."""
    sheets = []
    for runs in _runs_by_data(table, folder):
        sides = [_systems(runs, name, server=False) for name in (first, second)]
        for side in sides:
            if len(side) > 1:
                keys = systems.differing_keys(system[0] for system in side) or ["nothing"]
                raise UserError(
                    f"{side[0][0].name} and {side[1][0].name} are of one row, but are not seeds of "
                    f"one system: they differ in {', '.join(keys)}. Move one out of {folder}."
                )
        if all(sides):
            (system,), (baseline,) = sides
            dataset = systems.dataset_of(system[0].run)
            both = Scorer(dataset.references("test") if dataset else {})(system + baseline)
            found = systems.differences(both[: len(system)], both[len(system) :])
            cells = [["Metric", "Difference", "95% interval"]]
            cells += [[metric, *difference.cells()] for metric, difference in found.items()]
            notes = [f"Seeds: {len(system)} and {len(baseline)}."]
            notes.append(systems.interval_note([system, baseline]))
            for name, own in ((first, system), (second, baseline)):
                if departures(own[0].identity):
                    notes.append(f"{name} is a variant, and not the paper's method.")
            sheets.append(Sheet(f"{first} minus {second}", cells, notes, _data_of(runs)))
    if not sheets:
        raise UserError(f"--compare needs finished runs of {first} and {second}, on the same data.")
    return sheets


def _runs_by_data(table: Table, folder: files.PathLike) -> list[list[Run]]:
    """Groups the runs of the table's rows by their data. With no runs, one group is empty."""
    groups = collections.defaultdict(list)
    for run in systems.open_runs(folder):
        label = run.settings.label
        if label in table.names or label.removesuffix(LITERAL) in table.names:
            groups[run.manifest["data"]["fingerprint"]].append(run)
    return list(groups.values()) or [[]]


def _systems(runs: list[Run], name: str, server: bool) -> list[System]:
    """Pools a row's runs, by their last phase's test scores or else by the COCO server's."""
    trials = []
    for run in runs:
        if run.settings.label != name:
            continue
        phase = "scst" if run.settings.scst.epochs else "xe"
        if server and (run.folder / _SERVER_SCORES).exists():
            trials.append(Trial(str(run.folder), {"scores": _server_scores(run)}, run, phase))
        elif trial := systems.trial_of_run(run, phase, "test"):
            trials.append(trial)
    return systems.pool(trials)


def _server_scores(run: Run) -> dict[str, float]:
    """Returns the scores that the user has saved from the server, by column, such as CIDEr/c40."""
    path = run.folder / _SERVER_SCORES
    stored = files.read_json(path)
    try:
        return {f"{name}/{c}": float(score) for c in stored for name, score in stored[c].items()}
    except (AttributeError, TypeError, ValueError) as error:
        raise UserError(f'{path} must look like {{"c5": {{"CIDEr": 1.0}}, "c40": ...}}.') from error


def _fill(table: Table, runs: list[Run]) -> Sheet:
    """Fills the table with runs on one set of data. The paper's figures stay if it is theirs."""
    columns = table.columns.split()
    if runs and runs[0].manifest["data"]["paragraphs"]:
        columns += ["Words", "Sentences", "Repetition"]
    is_papers_data = not runs or _is_papers_data(runs[0], table)
    cells = [["Model", "Source", *(_TITLES.get(column, column) for column in columns)]]
    blank = ["-"] * len(columns)
    trials: list[Trial] = []
    footnotes: dict[str, int] = {}
    for row in _with_twins(table, runs):
        if row.paper and is_papers_data:
            figures = (row.paper.split() + blank)[: len(columns)]
            cells.append([row.title, "paper" if row.name else "quoted", *figures])
        if not row.name:
            continue
        pooled = _systems(runs, row.name, server="/" in table.columns)
        standard = Settings.of(table.config(row.name))
        if not pooled:
            mark = ", variant" if departures(standard.result_fields()) else ""
            cells.append([row.title, f"not yet run ({row.name}){mark}", *blank])
        for system in pooled:
            source = "yours, 1 seed" if len(system) == 1 else f"yours, {len(system)} seeds"
            if departures(system[0].identity):
                source += ", variant"
            for text in _footnotes(system, standard, pooled):
                source += f" [{footnotes.setdefault(text, len(footnotes) + 1)}]"
            values = [[_value(trial, column) for trial in system] for column in columns]
            cells.append([row.title, source, *map(mean_and_deviation, values)])
            trials += system
    notes = [f"[{number}] {text}" for text, number in footnotes.items()]
    notes += _variant_notes(table, trials)
    notes += _notes(table, trials, is_papers_data)
    latex = {row.title: row.latex for row in table.rows}
    return Sheet(table.title, cells, notes, _data_of(runs), latex)


def _with_twins(table: Table, runs: list[Run]) -> Iterator[Row]:
    """Yields the table's rows, each followed by its literal twin if that has been trained."""
    labels = {run.settings.label for run in runs} - set(table.names)
    for row in table.rows:
        yield row
        if row.name and row.name + LITERAL in labels:
            yield Row(f"{row.title}, to the letter", name=row.name + LITERAL)


def _is_papers_data(run: Run, table: Table) -> bool:
    """Whether the run's data has the paper's sizes, and features that no backbone of ours made."""
    if not table.data or run.features.get("source"):
        return False
    sizes = {split: own["images"] for split, own in run.manifest["data"]["splits"].items()}
    sizes["width"] = run.features["width"]
    # Copies of COCO lack a damaged training photograph or two.
    if math.isclose(sizes["train"], table.data["train"], rel_tol=1e-4):
        sizes["train"] = table.data["train"]
    return sizes == table.data


def _data_of(runs: list[Run]) -> str:
    return runs[0].manifest["data"]["dir"] if runs else ""


def _value(trial: Trial, column: str) -> float | None:
    value = (trial.record["scores"] | trial.record.get("cost", {})).get(column)
    return None if value is None else value * _SCALES.get(column, 100)


def _footnotes(system: System, standard: Settings, row: list[System]) -> Iterator[str]:
    """Yields what sets a system apart from its row's `standard`, and from its other systems."""
    runs = [trial.run for trial in system if trial.run]
    identity = system[0].identity
    wanted = standard.result_fields()
    wanted |= {f"source of {name}": plugins.source_digest(name) for name in plugins.named(standard)}
    compared = wanted.keys() | runs[0].settings.result_fields().keys()
    if changes := [f"{k}={v}" for k, v in identity.items() if k in compared and wanted.get(k) != v]:
        yield f"Differs from the row's config: {', '.join(changes)}."
    if len(row) > 1:
        keys = [key for key in systems.differing_keys(own[0] for own in row) if key not in compared]
        facts = "".join(f"; {key}: {identity.get(key)}" for key in keys)
        yield f"From {', '.join(run.folder.name for run in runs)}{facts}."
    if earlier := [run.folder.name for run in runs if run.default_phase != run.final_phase]:
        yield f"The last phase's scores. Earlier weights validated better in {', '.join(earlier)}."
    if seen := system[0].record.get("seen"):
        yield f"Without {seen:,} test images that these weights were trained on."


def _variant_notes(table: Table, trials: list[Trial]) -> Iterator[str]:
    """Yields how the rows, trained or not, depart from their paper, and their twins' names."""
    rows = {name: Settings.of(table.config(name)).result_fields() for name in table.names}
    every = [*rows.values(), *(trial.identity for trial in trials)]
    if meanings := dict.fromkeys(own.meaning for fields in every for own in departures(fields)):
        yield f"A variant is not the paper's method: {', and '.join(meanings)}."
    if twins := [name + LITERAL for name, fields in rows.items() if departures(fields)]:
        yield f"The paper's method is trained under these names: {', '.join(twins)}."


def _notes(table: Table, trials: list[Trial], is_papers_data: bool) -> Iterator[str]:
    if table.note and (is_papers_data or not table.data):
        yield table.note
    if trials:
        blocking = {"on" if own.identity["decode.block_trigrams"] else "off" for own in trials}
        yield f"Trigram blocking: {' and '.join(sorted(blocking))}."
    if trials and {"train_hours", "test_ms"} & set(table.columns.split()):
        yield f"Yours ran on {' and '.join(sorted({own.record['hardware'] for own in trials}))}."
    if table.data and not is_papers_data:
        yield "This is not the paper's data, so the paper's figures are left out."
