"""Whole runs, through the command line, at tiny widths."""

import contextlib
import dataclasses
import gc
import json
import logging
import os
import shutil
import signal
import traceback
import weakref
import zipfile

import filelock
import fsspec
import jax
import numpy as np
import pytest
from etils import epath
from helpers import (
    QUICK,
    TINY,
    assert_trees_close,
    compilations,
    flags,
    without_times,
    write_scenes,
)

from cavp_jax import Captioner, UserError, load_config, train_and_evaluate
from cavp_jax.config import BUNDLED, flatten, make_config
from cavp_jax.data.codec import VocabularyMap
from cavp_jax.data.readers.feature_files import read_features
from cavp_jax.inference.evaluate import score_split
from cavp_jax.runs.logs import MetricsLog, read_metrics
from cavp_jax.runs.record import Start
from cavp_jax.runs.run import Run
from cavp_jax.runtime import devices
from cavp_jax.settings import Settings
from cavp_jax.training import phases, progress, train, validation
from cavp_jax.training.saving import Interrupted
from cavp_jax.training.steps import StepInputs
from cavp_jax.training.validation import Validator, comment_on


@pytest.fixture(scope="module")
def config(scenes):
    layer = {
        "data.dir": str(scenes.folder),
        "data.standardize": True,
        "evaluation.metrics": ("CIDEr",),
    }
    return make_config(QUICK, TINY["updown"], layer, {"optimizer.average": 0.5})


@pytest.fixture(scope="module")
def finished(config, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "run"
    rows = []
    return folder, train_and_evaluate(config, folder, on_log=rows.append), rows


@pytest.fixture
def run(finished, tmp_path):
    """A copy, somewhere else."""
    return shutil.copytree(finished[0], tmp_path / "copy")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    write_scenes(folder, 60)
    return folder


def test_a_run_learns_and_records_it(run, scenes):
    rows = without_times(run)
    losses = [row["loss"] for row in rows if row["phase"] == "xe" and "loss" in row]
    assert losses[-1] < losses[0] - 0.1
    assert [row["phase"] for row in rows if "val_cider" in row] == ["xe", "xe", "scst"]
    assert {"reward", "advantage"} <= rows[-2].keys()
    assert "Validation CIDEr" in (run / "report.html").read_text()
    assert b"scst/reward" in next((run / "tensorboard").glob("events*")).read_bytes()
    center = Run(run).variables()["statistics"]["image"]["center"]
    np.testing.assert_array_equal(center, scenes.standardization()[0])


def test_train_evaluate_caption_and_score_agree(run, finished, files, command, tmp_path):
    phase = Run(run).default_phase
    trained = finished[1][phase]["test"]
    assert json.loads(command("evaluate", run, "--json", "--metrics", "CIDEr")) == trained
    stored = json.loads((run / f"captions/{phase}_test.json").read_text())
    assert len(stored) == len({result["image_id"] for result in stored}) == 6
    captions = json.loads(command("caption", run, "--features", files / "features.h5", "--json"))
    assert len(captions) == 60
    assert all(result in captions for result in stored)
    words = (
        "--references",
        files / "captions.json",
        "--results",
        run / f"captions/{phase}_test.json",
    )
    assert json.loads(command("score", *words, "--json", "--metrics", "CIDEr")) == trained
    assert json.loads(command("evaluate", run, run, "--json", "--metrics", "CIDEr")) == trained


def test_captioning_options(run, files, command, tmp_path):
    words = "caption", run, "--features", files / "features.h5", "--json"
    best = json.loads(command(*words, "--beam", "3", "--n-best", "2"))
    assert best[0]["image_id"] == best[1]["image_id"]
    assert best[0]["score"] > best[1]["score"]
    assert command(*words, "--top-k", "5") != command(*words, "--top-k", "5", "--seed", "1")
    first = next(read_features([files / "features.h5"]))
    assert Captioner.load(run, beam=3).caption_features(first.values) == best[0]["caption"]
    np.save(tmp_path / "narrow.npy", np.ones((2, 3)))
    assert "3 wide" in command("caption", run, "--features", tmp_path / "narrow.npy", fails=True)


@pytest.mark.parametrize("phase", [phases.CrossEntropy, phases.SelfCritical])
def test_an_interrupted_run_ends_as_an_undisturbed_one(phase, config, run, tmp_path, monkeypatch):
    step = phase.step

    def interrupted(self, *arguments):
        signal.raise_signal(signal.SIGTERM)
        return step(self, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(progress, "_LAG", 0)  # An epoch has three steps, and this stops it after two.
        patch.setattr(phase, "step", interrupted)
        with pytest.raises(Interrupted, match=f"step 2 of {phase.name}"):
            train_and_evaluate(config, tmp_path / "again")
    with open(tmp_path / "again/metrics.jsonl", "a") as log:
        log.write('{"phase": "written after the checkpoint"}\n{"cut sh')
    train_and_evaluate(config, tmp_path / "again")
    assert_trees_close(*(Run(r).last.latest()[1] for r in (run, tmp_path / "again")), rtol=0)
    assert without_times(tmp_path / "again") == without_times(run)


def test_a_stop_request_is_honoured_in_epochs_of_one_step(config, tmp_path):
    short = make_config(config, {"xe.epochs": 9, "data.train_images": 16})
    with pytest.raises(Interrupted, match="step 2 of xe"):
        train_and_evaluate(short, tmp_path, on_log=lambda row: signal.raise_signal(signal.SIGTERM))


def test_a_stop_request_in_a_phases_last_validation_is_honoured(config, tmp_path, monkeypatch):
    def validate(*_):
        signal.raise_signal(signal.SIGTERM)
        return {"val_cider": 0.5}

    monkeypatch.setattr(Validator, "__call__", validate)
    with pytest.raises(Interrupted, match="step 3 of xe"):
        train_and_evaluate(make_config(config, {"xe.epochs": 1}), tmp_path)
    assert Run(tmp_path).last.numbers() == Run(tmp_path).best["xe"].numbers() == [3]
    assert not Run(tmp_path).best["scst"].numbers()


@pytest.mark.parametrize("damaged", ["notes/metadata", "arrays/_METADATA"])
def test_an_empty_file_in_a_checkpoint_falls_back_too(damaged, config, run, finished):
    (run / "checkpoints/last/9" / damaged).write_bytes(b"")
    assert Run(run).last.latest().number == 6
    train_and_evaluate(config, run)
    assert Run(run).last.latest().checksum == Run(finished[0]).last.latest().checksum


def test_a_damaged_checkpoint_falls_back_to_the_one_before(config, run, finished, caplog):
    logging.getLogger("cavp_jax").propagate = True
    largest = max(
        (p for p in (run / "checkpoints/last/9").rglob("*") if p.is_file()),
        key=lambda p: p.stat().st_size,
    )
    largest.write_bytes(bytes(largest.stat().st_size))
    train_and_evaluate(config, run)
    assert "last/9 is damaged" in caplog.text
    assert_trees_close(*(Run(r).last.latest()[1] for r in (run, finished[0])), rtol=0)


def kept(run):
    """The numbers and checksums of a run's best weights, and its log."""
    best = {name: kind.latest() for name, kind in Run(run).best.items()}
    return {name: (s.number, s.checksum) for name, s in best.items()}, read_metrics(Run(run).folder)


def test_a_finished_run_without_its_last_checkpoint_is_only_scored(config, run, finished):
    shutil.rmtree(run / "checkpoints/last")
    shutil.rmtree(run / "scores")
    with pytest.raises(UserError, match="has no checkpoints/last, so it cannot resume"):
        train_and_evaluate(make_config(config, {"scst.epochs": 2}), run)
    assert Run(run).settings.scst.epochs == 1
    assert train_and_evaluate(config, run) == finished[1]
    assert kept(run) == kept(finished[0])
    assert not Run(run).last.numbers()


def test_an_unfinished_run_without_its_last_checkpoint_is_refused(config, run):
    shutil.rmtree(run / "checkpoints/last")
    (run / "report.html").unlink()
    log = run / "metrics.jsonl"
    log.write_text("".join(log.read_text().splitlines(keepends=True)[:-2]))
    with pytest.raises(UserError, match="has no checkpoints/last, so it cannot resume"):
        train_and_evaluate(config, run)


def test_epochs_that_are_trained_again_replace_no_better_weights(config, run, monkeypatch):
    before = kept(run)[0]
    shutil.rmtree(run / "checkpoints/last/9")
    monkeypatch.setattr(Validator, "__call__", lambda *_: {"val_cider": -1.0})
    train_and_evaluate(make_config(config, {"scst.epochs": 2, "evaluation.splits": ()}), run)
    assert Run(run).last.numbers() == [9, 12]
    assert kept(run)[0] == before


def test_a_run_whose_best_weights_are_gone_does_not_pass_for_finished(config, run):
    shutil.rmtree(run / "checkpoints/best_scst")
    with pytest.raises(UserError, match="best_scst is gone"):
        train_and_evaluate(config, run)


@pytest.mark.parametrize(
    ("references", "message"),
    [([["a cat"]], "only one validation image"), ([["a cat"]] * 3, "have the same captions")],
)
def test_validation_that_cannot_tell_epochs_apart_is_not_used(
    references, message, run, monkeypatch, logged
):
    dataset = Run(run).dataset()
    monkeypatch.setattr(validation.seen, "held_out", lambda *_: np.arange(len(references)))
    monkeypatch.setattr(dataset, "references", lambda split: dict(enumerate(references)))
    assert validation.Validation(Run(run), dataset, None)("xe", None) == {}
    assert message in logged.text


def test_epochs_that_all_score_alike_are_pointed_out(run, logged):
    row = {"phase": "xe", "step": 1, "val_cider": 0.6, "val_cider_shuffled": 0.1}
    (run / "metrics.jsonl").write_text(f"{json.dumps(row)}\n" * 3)
    comment_on(Run(run))
    assert "could not tell the cross-entropy epochs apart" in logged.text


def test_a_new_language_raises_only_the_cross_entropy_rate(config, run, monkeypatch):
    opened = Run(run, make_config(config, {"optimizer.new_language_rate": 10.0}))
    opened.record = dataclasses.replace(opened.record, start=Start("", False, new_language=True))
    monkeypatch.setattr(opened, "variables", lambda which: Run(run).variables("xe"))
    shutil.rmtree(run / "checkpoints/last")
    dataset = opened.dataset()
    codec = VocabularyMap(dataset, opened.vocabulary, opened.limits)
    made = phases.make_phases(opened.model, dataset.split("train"), codec, opened.settings)
    starts = [train._starting_point(opened, dataset, phase) for phase in made.values()]
    assert [progress.rate_scale for _, progress in starts] == [10, 1]


def test_resuming_with_changes(config, run, paragraph_scenes):
    with pytest.raises(UserError, match="config.xe.learning_rate was 0.01, is 0.5"):
        train_and_evaluate(make_config(config, {"xe.learning_rate": 0.5}), run)
    with pytest.raises(UserError, match="not trained on this data"):
        train_and_evaluate(make_config(config, {"data.dir": str(paragraph_scenes.folder)}), run)
    with filelock.FileLock(run / ".lock"), pytest.raises(UserError, match="Another process"):
        train_and_evaluate(config, run)


def test_a_run_resumes_with_its_own_config_and_keeps_its_validation_decoder(
    run, command, monkeypatch
):
    refusal = command(
        "train", "--config=demo", "--data", Run(run).data_folder, "--workdir", run, fails=True
    )
    assert f"`cavp-jax train --workdir {run}`" in refusal
    assert "Give a --config" in command("train", "--workdir", run / "none", fails=True)
    decoders, make = [], validation.make_decoder
    monkeypatch.setattr(validation, "make_decoder", lambda d, *r: decoders.append(d) or make(d, *r))
    changes = {"scst.epochs": 2, "runtime.log_every": 9, "decode.beam": 1}
    assert "Greedy" in command("train", "--workdir", run, *flags(changes))
    assert Run(run).last.numbers() == [9, 12]
    assert [decode.beam for decode in decoders] == [2]
    assert Run(run).identity["validation's decoding"]["beam"] == 2
    assert Run(run).record.precisions == ("float32",)


def test_a_shared_phase_gives_what_the_run_would_have_trained(config, finished, tmp_path):
    changes = {"xe.shared": True, "scst.epochs": 0, "evaluation.splits": ()}
    for name in ("first", "second"):
        train_and_evaluate(make_config(config, changes), tmp_path / name)
    assert len(list(tmp_path.glob("shared-xe-*"))) == 1
    assert Run(tmp_path / "second").weights_id("xe") == Run(finished[0]).weights_id("xe")


def test_nothing_compiles_once_a_phase_is_under_way(config, tmp_path, monkeypatch):
    """Not when scheduled sampling begins, nor at a short last batch. It takes a trace too."""
    seen = {}
    for phase in (phases.CrossEntropy, phases.SelfCritical):

        def counting(self, *arguments, step=phase.step):
            before = len(compiled)
            result = step(self, *arguments)
            seen.setdefault(self.name, []).append(len(compiled) - before)
            return result

        monkeypatch.setattr(phase, "step", counting)
    changes = {
        "xe": {"sampling_cap": 0.2, "sampling_every": 1, "batch_size": 15},
        "runtime.profile_steps": 1,
    }
    with compilations() as compiled:
        train_and_evaluate(
            make_config(config, changes, {"evaluation.splits": ()}), tmp_path / "run"
        )
    assert [count > 0 for count in seen["xe"]] == [True, True] + [False] * 7  # One is a rehearsal.
    assert [count > 0 for count in seen["scst"]] == [True, False, False]
    assert list((tmp_path / "run/tensorboard").rglob("*.xplane.pb"))


def test_a_library_call_leaves_no_programs_of_its_own_and_spares_the_hosts(
    config, tmp_path, monkeypatch
):
    short = make_config(config, {"xe.epochs": 1, "scst.epochs": 0, "evaluation.metrics": ()})
    monkeypatch.setattr("ctypes.CDLL", None)  # So that mallopt would fail.
    hosts_function, loaded = jax.jit(lambda x: 3 * x), jax.devices()[0].client.live_executables
    hosts_function(1.0)
    counts = []
    for name in ("first", "second"):
        train_and_evaluate(short, tmp_path / name)
        gc.collect()
        counts.append(len(loaded()))
    assert counts[1] <= counts[0]
    with compilations() as compiled:
        hosts_function(1.0)
    assert not compiled
    assert "gcs" not in fsspec.config.conf


def test_a_traceback_from_one_phase_does_not_hold_its_state_on_the_devices(
    config, tmp_path, monkeypatch
):
    frames, states, held = [], [], []
    validate, step = Validator.__call__, phases.SelfCritical.step

    def keep_the_frame_and_validate(self, variables, *rest):
        frames.extend(f for f, _ in traceback.walk_stack(None) if "phase" in f.f_code.co_name)
        states.append(weakref.ref(jax.tree.leaves(variables["params"])[0]))
        return validate(self, variables, *rest)

    def look_and_step(*arguments):
        held.append(states[0]() is not None)
        return step(*arguments)

    monkeypatch.setattr(Validator, "__call__", keep_the_frame_and_validate)
    monkeypatch.setattr(phases.SelfCritical, "step", look_and_step)
    short = make_config(config, {"xe.epochs": 1, "scst.epochs": 1, "evaluation.metrics": ()})
    train_and_evaluate(short, tmp_path / "run")
    assert frames
    assert held[:1] == [False]


def test_a_plateau_lowers_the_rate(config, tmp_path, monkeypatch):
    scores = iter([0.1, 0.3, 0.2, 0.3, 0.1, 0.4, 0.1])
    monkeypatch.setattr(
        "cavp_jax.training.validation.Validator.__call__", lambda *_: {"val_cider": next(scores)}
    )
    scales, step = [], phases.CrossEntropy.step

    def recording(self, state, batch, controls):
        scales.append(controls.rate_scale)
        return step(self, state, batch, controls)

    monkeypatch.setattr(phases.CrossEntropy, "step", recording)
    plateau = {"epochs": 7, "schedule": "plateau", "decay_every": 2, "decay_rate": 0.5}
    changes = {"xe": plateau, "scst.epochs": 0, "evaluation.splits": ()}
    train_and_evaluate(make_config(config, changes), tmp_path / "run")
    assert scales[::3] == [1, 1, 1, 1, 0.5, 0.5, 0.5]
    rates = [row["learning_rate"] for row in without_times(tmp_path / "run") if "val_cider" in row]
    assert rates == pytest.approx([0.01 * scale for scale in scales[::3]])


def test_without_java_a_run_finishes_and_says_so(config, run, command, monkeypatch):
    shutil.rmtree(run / "scores")
    monkeypatch.setenv("PATH", "")
    words = flags(config, {"evaluation.metrics": "Bleu,METEOR,ROUGE_L,CIDEr"})
    header = command("train", "--config=demo", *words, "--workdir", run).splitlines()[0]
    assert header.split()[3:] == ["Bleu_4", "ROUGE_L", "CIDEr"]
    assert command.stderr.startswith("Will not be scored: METEOR, because Java is not installed")
    assert command.stderr.count("METEOR") == 1


def test_weights_that_are_not_finite_are_never_saved(run):
    last = Run(run).last
    with pytest.raises(UserError, match="no longer finite"):
        last.save(99, {"a": np.float32([1, np.nan])}, {})
    assert last.numbers() == [6, 9]


def test_a_full_disk_stops_the_run_and_it_resumes(config, run, monkeypatch):
    longer, before = make_config(config, {"scst.epochs": 2}), without_times(run)
    (draft := run / "checkpoints/last/10.orbax-checkpoint-tmp").mkdir()
    usage = shutil.disk_usage(run)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1000))
        with pytest.raises(UserError, match="No space left on device for a checkpoint.*Free some"):
            train_and_evaluate(longer, run)
    assert Run(run).last.latest()[0] == 9
    train_and_evaluate(longer, run)
    assert Run(run).last.numbers() == [9, 12]
    assert without_times(run)[: len(before)] == before
    assert [row["step"] for row in without_times(run)[len(before) :]] == [10, 12, 12]
    assert not draft.exists()


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="only Linux has /dev/full")
def test_a_full_disk_under_the_event_file_raises_and_does_not_hang(tmp_path, monkeypatch):
    opening = "tensorboardX.record_writer.open_file"
    monkeypatch.setattr(opening, lambda _: open("/dev/full", "wb"))  # noqa: SIM115
    log = MetricsLog(epath.Path(tmp_path), 0, 0)
    with pytest.raises(OSError, match="No space left"):
        log.write({"phase": "xe", "step": 1, "loss": 2.0})
    with contextlib.suppress(OSError):
        log.close()


def test_a_failed_write_costs_no_checkpoint(run, monkeypatch):
    def full(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("orbax.checkpoint.Checkpointer.save", full)
    with pytest.raises(UserError, match="No space left"):
        Run(run).last.save(99, {"a": np.ones(2)}, {})
    assert Run(run).last.latest()[0] == 9


def test_running_out_of_memory_names_the_field(config, tmp_path, monkeypatch):
    def exhausted(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 9 bytes.")

    monkeypatch.setattr(phases.CrossEntropy, "step", exhausted)
    with pytest.raises(UserError, match="Raise config.runtime.accumulate"):
        train_and_evaluate(config, tmp_path / "run")


def test_submit(run, command, tmp_path):
    for key in (1, 2, 3):
        np.save(tmp_path / f"COCO_val2014_{key:012}.npy", np.ones((2, 64)))
    for split, ids in (("val", [1, 2]), ("test", [3, 4])):
        (tmp_path / f"{split}.json").write_text(json.dumps({"images": [{"id": i} for i in ids]}))
    words = ["submit", run, "--features", tmp_path, "--out", tmp_path / "out.zip"]
    words += ["--val", tmp_path / "val.json", "--test", tmp_path / "test.json"]
    assert "the server wants 40,504" in command(*words, fails=True)
    assert "no readable features: 4" in command(*words, "--partial", fails=True)
    assert "would refuse" in command(*words, "--partial", "--name", "a_b", fails=True)
    command(*words, "--partial", "--fill", "a photograph")
    with zipfile.ZipFile(tmp_path / "out.zip") as archive:
        assert archive.namelist() == [
            f"captions_{s}2014_cavp_results.json" for s in ("val", "test")
        ]
        assert json.loads(archive.read(archive.namelist()[1]))[1] == {
            "image_id": 4,
            "caption": "a photograph",
        }
    assert "already exists" in command(*words, fails=True)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--config=configs/coco_cavp.py"], "cavp-jax download coco"),
        (["--config=nothing"], "one of: caag_table1"),
        (["--config=cavp_table3"], "Rows: updown, cavp_scratch"),
        (["--config=demo", "--config.xe.epoch=1"], "Did you mean config.xe.epochs"),
        (["--config=demo", "--config.xe.epochs=many"], "a whole number"),
        (["--config=demo", "--config.xe.batch_size", "0"], "more than 0"),
        (["--config=demo", "--config.model.context=all"], "one of history, last"),
        (["--config=demo", "--config.model.dropout=1"], "dropout must be 0 or more, and less"),
        (["--config=demo", "--config.scst.schedule=steps"], "Use step, cosine, plateau"),
        (["--config=demo", "--config.model.name=rnn"], "Use cavp, updown"),
        (["--config=demo", "--config.data.train_splits=train,test"], "trains on the test split"),
        (["--config=demo", "--epochs=3"], "--config.a.b=value"),
        (["--config=demo", "--data=/"], "has no dataset.json"),
    ],
)
def test_a_mistake_gets_one_message_and_writes_nothing(
    words, message, command, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    assert message in command("train", *words, fails=True)
    assert not list(tmp_path.iterdir())


def test_every_config_loads():
    for path in BUNDLED.glob("*.py"):
        assert "--config=" in path.read_text().split('"""')[1], path
        if "TABLE" not in path.read_text():
            assert load_config(path.stem).label


def test_files_whose_owner_has_no_name(config, run, files, command, tmp_path, monkeypatch):
    """As in a container that was started with --user."""

    def nameless(number):
        raise KeyError(number)

    monkeypatch.setattr("pwd.getpwuid", nameless)
    monkeypatch.setattr("grp.getgrgid", nameless)
    inputs = "--captions", files / "captions.json", "--features", files / "features.h5"
    command("prepare", *inputs, "--out", tmp_path / "data")
    train_and_evaluate(make_config(config, {"scst.epochs": 2, "evaluation.splits": ()}), run)
    assert Run(run).last.numbers() == [9, 12]


def test_rotating_out_a_linked_checkpoint_spares_what_it_leads_to(run, tmp_path):
    kept = (run / "checkpoints/last/6").rename(tmp_path / "kept")
    (run / "checkpoints/last/6").symlink_to(kept)
    before = {file: file.read_bytes() for file in kept.rglob("*") if file.is_file()}
    Run(run).last.save(12, {"a": np.ones(2)}, {})
    assert Run(run).last.numbers() == [9, 12]
    assert before == {file: file.read_bytes() for file in before} != {}


@pytest.mark.parametrize(
    ("changes", "phase", "mix"),
    [({}, "xe", 0.0), ({"xe.auxiliary_weight": 1.0}, "xe", 0.5), ({}, "scst", 0.5)],
)
def test_validation_leaves_out_an_auxiliary_head_that_the_phase_does_not_train(
    changes, phase, mix, config, run, monkeypatch
):
    monkeypatch.setattr(validation, "Validator", lambda model, *_: lambda *_: model.mix)
    opened = Run(run, make_config(config, TINY["caag"], changes))
    assert validation.Validation(opened, opened.dataset(), None)(phase, None) == mix


def test_empty_captions_are_pointed_out(scenes, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("cavp_jax"), "propagate", True)
    split = scenes.split("test")
    score_split(dict.fromkeys(split.references, "") | {"scene00001": "a cat"}, split, ())
    assert "5 of 6 captions have one word or none" in caplog.text


def test_a_callback_gets_each_logged_row(finished):
    assert finished[2] == read_metrics(Run(finished[0]).folder)


def test_validation_decodes_as_the_scores_do(run, finished):
    """The scenes' captions are tokenised alike for training and for scoring."""
    opened = Run(run)
    scores = train_and_evaluate(make_config(opened.config, {"evaluation.splits": ("val",)}), run)
    assert opened.validation_score("xe") == pytest.approx(scores["xe"]["val"]["CIDEr"])


def with_validation_score(run, phase, score):
    best = Run(run).best[phase]
    best.save(99, best.latest().arrays, {"val_cider": score})


def test_the_default_weights_are_those_that_validated_best(run):
    for score, phase in ((99.0, "scst"), (-1.0, "xe")):
        with_validation_score(run, "scst", score)
        assert_trees_close(Run(run).variables(), Run(run).variables(phase), rtol=0)


def test_starting_weights_that_validate_best_are_handed_back(run, command, tmp_path, monkeypatch):
    scores = iter([0.5, 0.4])
    monkeypatch.setattr(Validator, "__call__", lambda *_: {"val_cider": next(scores)})
    words = "--config", run, "--workdir", tmp_path / "more"
    command("train", *words, *flags({"xe.epochs": 1, "scst.epochs": 0}))
    assert "starting 50.0, cross-entropy 40.0. The run captions with its starting" in command.stderr
    more, source = Run(tmp_path / "more"), Run(run)
    assert_trees_close(more.variables(), source.variables(), rtol=0)
    assert more.weights_id("xe") != source.weights_id()
    before = source.scores(source.default_phase, "test")
    assert more.scores("start", "test")["captions"] == before["captions"]
    command("export", more.folder, "--out", tmp_path / "small")
    assert_trees_close(Run(tmp_path / "small").variables(), source.variables(), rtol=0)
    assert "derive from the model `copy`" in (tmp_path / "small/README.md").read_text()


@pytest.mark.parametrize(("score", "shuffled"), [(0.0, 0.0), (0.21, 0.2), (0.6, 0.2)])
def test_a_run_that_has_learnt_nothing_says_so(score, shuffled, run, logged):
    row = {"phase": "xe", "step": 1, "val_cider": score, "val_cider_shuffled": shuffled}
    (run / "metrics.jsonl").write_text(json.dumps(row) + "\n")
    comment_on(Run(run))
    assert ("has learnt nothing" in logged.text) == (score < 0.5)


def test_a_sweep_trains_each_combination_once_and_a_new_seed_compiles_nothing(
    config, command, tmp_path
):
    short = dict(flatten(make_config(config, {"xe.epochs": 1, "scst.epochs": 0})))
    del short["seed"], short["decode.min_words"]
    words = ["train", "--config=demo", *flags(short), "--workdir", tmp_path, "--seeds", "0", "7"]
    printed = command(*words, "--sweep", "decode.min_words", "1")
    names = ["demo-decode.min_words=1", "demo-decode.min_words=1-seed7"]
    assert sorted(path.name for path in tmp_path.iterdir()) == names
    assert all(f"{name}, xe, test" in printed for name in names)
    assert without_times(tmp_path / names[0]) != without_times(tmp_path / names[1])
    assert command(*words, "--sweep", "decode.min_words", "01") == printed
    assert "xe epoch" not in command.stderr
    (pooled,) = json.loads(command("compare", tmp_path, "--json"))
    assert len(pooled["pools"]) == 2
    assert "is a run" in command(*words, "--workdir", tmp_path / names[0], fails=True)

    def programs(run):
        dataset, settings = run.dataset(), make_config(run.config, {"scst.epochs": 1})
        codec = VocabularyMap(dataset, run.vocabulary, run.limits)
        made = phases.make_phases(run.model, dataset.split("train"), codec, Settings.of(settings))
        for phase in made.values():
            state = devices.replicate(phase.optimizer.start(run.variables()))
            function, arguments = phase.programs(state, phase.load(0), StepInputs())[0]
            yield function.mapped.lower(*arguments).as_text()

    assert [*programs(Run(tmp_path / names[0]))] == [*programs(Run(tmp_path / names[1]))]
