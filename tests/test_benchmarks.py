"""The benchmarks run, at tiny sizes. Nothing here is timed."""

import json
import sys

import pytest
from helpers import QUICK, TINY, random_regions, tiny

from benchmarks import __main__ as benchmarks
from benchmarks import drafts, heads, idle, ours, workload
from cavp_jax import train_and_evaluate
from cavp_jax.config import make_config
from cavp_jax.runs.run import Run


def test_every_work_runs(monkeypatch, capsys):
    monkeypatch.setattr(workload, "coco_captions", lambda: workload.generated_captions(120))
    monkeypatch.setattr(workload, "CLASSES", 50)
    monkeypatch.setattr(ours, "matrix_peak", lambda precision: 1e9)
    works = ["reward", "input", "xe_step", "scst_step", "beam"]
    words = ["--models", "att2all", "--works", *works, "--images", "4", "--rounds", "1", "--json"]
    words += [f"--set=model.{field}=4" for field in ("hidden", "embedding", "attention")]
    monkeypatch.setattr(sys, "argv", ["benchmarks", *words])
    benchmarks.main()
    rows = json.loads(capsys.readouterr().out)
    assert [row["work"] for row in rows] == works
    assert all(row["seconds"] > 0 for row in rows)
    assert rows[3]["words"] == pytest.approx(
        rows[2]["words"], abs=0.5
    )  # The samples keep the pace.


def test_the_hosts_share_is_measured_for_both_phases(monkeypatch):
    monkeypatch.setattr(workload, "CLASSES", 50)
    rows = idle.measure(workload.generated_captions(120), step_times=[1], steps=3)
    shares = {phase: share for phase, _, share in rows}
    assert list(shares) == ["xe", "scst"]
    assert all(-1e-6 < share < 1 for share in shares.values())


def test_a_paragraph_models_operations_are_counted_at_each_level():
    model, variables = tiny("hierarchical")
    _, for_a_sentence, for_a_token = ours._flops(model, variables, random_regions((4,)))
    hidden, embedding, attention, classes = 8, 6, 5, 11
    # Four queries; the keys of a history entry, of the context and of two choices; and Eq. 7.
    policy = 8 * hidden * attention + hidden**2 + 2 * hidden * 4 * hidden
    sentence = policy + (hidden + 2 * hidden + hidden) * 4 * hidden + hidden**2 + 2 * hidden
    token = policy + (2 * embedding + 3 * hidden) * 4 * hidden + hidden * classes
    assert (for_a_sentence, for_a_token) == (2 * sentence, 2 * token)


def test_a_draft_is_measured_by_a_head_and_by_a_bonus(scenes, tmp_path):
    own = {"data.dir": str(scenes.folder), "scst.epochs": 0, "evaluation.splits": ()}
    train_and_evaluate(make_config(QUICK, TINY["updown"], own), tmp_path)
    probe = drafts.Probe(Run(tmp_path), epochs=3, rate=3e-2)
    by_head, by_bonus = drafts.measure(probe, drafts.REFERENCE)
    # A barely trained network gains from any help, and most from words that are about the image.
    assert by_head > 0
    assert by_bonus > max(0, drafts.measure(probe, drafts.FOREIGN)[1])


def test_blinding_gives_one_head_even_weights_and_changes_the_loss(scenes, tmp_path):
    own = {"data.dir": str(scenes.folder), "scst.epochs": 0, "evaluation.splits": ()}
    train_and_evaluate(make_config(QUICK, TINY["cavp"], own), tmp_path)
    reader = heads.Reader(Run(tmp_path))
    whole = reader.read()
    assert set(whole.weights) == {"single", "context", "composition", "output"}
    blind = reader.read("output")
    assert blind.weights["output"] / blind.words == pytest.approx([1 / 3] * 3, abs=1e-4)
    assert whole.weights["output"] / whole.words != pytest.approx([1 / 3] * 3, abs=1e-4)
    assert blind.loss != whole.loss
