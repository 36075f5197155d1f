"""What users stored with a release opens in every later one.

Each folder in stored/ is a run with its prepared data inside, as that format's release wrote it.
Its expected.json has the test captions and their log-probabilities, by phase.
Never write one again: add a folder for each new format.
"""

import json
import pathlib
import shutil

import numpy as np
import pytest
from helpers import RECORDED, assert_trees_close

from cavp_jax import Captioner, train_and_evaluate
from cavp_jax.config import make_config
from cavp_jax.data import dataset
from cavp_jax.data.features import Features
from cavp_jax.runs import logs, run
from cavp_jax.settings import Optimization
from cavp_jax.training.optimizer import Optimizer

STORED = pathlib.Path(__file__).parent / "stored"


@pytest.fixture(params=sorted(path.name for path in STORED.iterdir()))
def stored(request, tmp_path):
    return run.Run(shutil.copytree(STORED / request.param, tmp_path / "run"))


def test_the_current_formats_have_an_example():
    newest = max(STORED.iterdir())
    assert json.loads((newest / "run.json").read_text())["format"] == run.FORMAT
    assert json.loads((newest / "data/dataset.json").read_text())["format"] == dataset.FORMAT


def test_a_stored_run_writes_the_captions_that_it_wrote(stored):
    for phase in ("xe", "scst"):
        captioner, split = (
            Captioner.load(stored.folder, weights=phase),
            stored.dataset().split("test"),
        )
        features, _, mask = split.read(np.arange(len(split)))
        images = [Features("", "", x[real]) for x, real in zip(features, mask, strict=True)]
        expected = json.loads((stored.folder / "expected.json").read_text())[phase]
        for (_, (best,)), (text, score) in zip(captioner.stream(images), expected, strict=True):
            assert best == (text, pytest.approx(score, abs=1e-4))


def test_a_stored_export_writes_what_its_run_wrote():
    folder = STORED / "format3"
    features, _, mask = run.Run(folder).dataset().split("test").read(np.arange(1))
    image = Features("", "", features[0][mask[0]])
    _, (found,) = next(Captioner.load(folder / "export").descriptions([image]))
    text, score = json.loads((folder / "expected.json").read_text())["scst"][0]
    assert (found.sentence, found.log_probability) == (
        f"{text.capitalize()}.",
        pytest.approx(score, abs=1e-4),
    )


def test_a_stored_run_resumes_on_its_stored_data(stored):
    before, step = logs.read_metrics(stored.folder), stored.last.numbers()[-1]
    classifier = stored.last.latest().arrays["params"]["classifier"]
    longer = {"scst.epochs": stored.config.scst.epochs + 1, "evaluation.splits": ()}
    train_and_evaluate(make_config(stored.config, longer), stored.folder)
    assert stored.last.numbers()[-1] > step
    if stored.manifest["format"] == 1:  # The update shows that Adam's moments were carried over.
        update = stored.last.latest().arrays["params"]["classifier"]["bias"] - classifier["bias"]
        np.testing.assert_allclose(
            update[:8], RECORDED["format1_next_update"], rtol=5e-3, atol=1e-7
        )
    assert logs.read_metrics(stored.folder)[: len(before)] == before


@pytest.mark.parametrize("weight_decay", [0.0, 0.1])
def test_format_1s_moments_find_their_place_in_the_optax_state(weight_decay):
    arrays = run.Run(STORED / "format1").last.latest().arrays
    optimizer = Optimizer(Optimization(weight_decay=weight_decay), lambda step: 1.0, ())
    state = optimizer.restore(optimizer.restore(arrays).to_arrays())
    adam, *_, schedule = state.optimizer
    assert adam.count == schedule.count == arrays["step"] > 0
    assert_trees_close(
        (adam.mu, adam.nu), (arrays["first_moment"], arrays["second_moment"]), rtol=0
    )
