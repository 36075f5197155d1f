"""What runs know of their images, code and precision, and what they trust. Nothing is trained."""

import json
import pathlib
import shutil
import sys

import h5py
import jax
import numpy as np
import pytest
from etils import epath
from PIL import Image

from cavp_jax import UserError, files, load_config, plugins, train_and_evaluate
from cavp_jax.config import make_config
from cavp_jax.data.dataset import Dataset
from cavp_jax.data.migrations import upgrade_digest
from cavp_jax.data.readers.feature_files import read_features
from cavp_jax.runs import locate, seen
from cavp_jax.runs.export import export
from cavp_jax.runs.logs import MetricsLog
from cavp_jax.runs.run import Run
from cavp_jax.training import resume, sharing
from cavp_jax.vision.photos import name_photos

STORED = pathlib.Path(__file__).parent / "stored"
UNKNOWN = "It is not known which images"


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    """An empty working folder that Python imports from, with nothing trusted."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(files, "CACHE", str(tmp_path / "cache"))


@pytest.fixture
def old(tmp_path):
    return shutil.copytree(STORED / "format3", tmp_path / "old")


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def create(config, name, dataset):
    return resume.create_or_resume(config, epath.Path(name), dataset)


@pytest.fixture
def prepare(command):
    def prepare(out, rows, *flags, box=1.0, shape=(2, 3)):
        """Prepares features for rows of a name, a caption and a split. Returns what it prints."""
        pathlib.Path("c.csv").write_text("\n".join(["image,caption,split", *map(",".join, rows)]))
        with h5py.File("f.h5", "w") as h5:
            for number, (name, *_) in enumerate(rows):
                stem = name.removesuffix(".jpg").rpartition("_")[2].lstrip("0")
                h5[f"{stem}_features"] = np.full(shape, number, "f4")
                h5[f"{stem}_boxes"] = np.full((shape[0], 4), box, "f4")
        return command("prepare", "--captions", "c.csv", "--features", "f.h5", "--out", out, *flags)

    return prepare


def test_unknown_training_images_stay_unknown_and_are_said_to_be(old, logged, tmp_path):
    def warns(run, dataset):
        logged.clear()
        seen.held_out([run], dataset, "test")
        return UNKNOWN in logged.text

    own = Dataset(old / "data")
    shutil.copytree(old / "data", "other")
    edit_json(tmp_path / "other/dataset.json", lambda data: data.update(fingerprint="other"))
    other = Dataset("other")
    assert not warns(Run(old), other)
    assert warns(Run(STORED / "imported"), own)

    export(Run(old / "export"), "again")
    assert "Not all of the training images" in (tmp_path / "again/README.md").read_text()
    for run in (Run(old / "export"), Run("again")):
        assert warns(run, other)
        assert not warns(run, own)
    for dataset, is_unknown in ((own, False), (other, True)):
        config = load_config("again", {"data.dir": str(dataset.folder)})
        assert warns(create(config, f"tuned{is_unknown}", dataset), dataset) == is_unknown

    edit_json(old / "run.json", lambda run: run["config"].update(init_from="gone"))
    assert warns(Run(old), own)


def test_the_starters_photographs_are_recognised_in_feature_files(prepare):
    names = "COCO_train2014_000000000009.jpg", "COCO_val2014_000000391895.jpg", "25.jpg"
    prepare("data", [(name, "a dog", "test") for name in names])
    keys = list(Dataset("data").references("test"))
    held_out = seen.held_out([locate.open_run("starter")], Dataset("data"), "test")
    assert {keys[index] for index in held_out} == {"391895", "25"}


def test_a_key_and_a_first_caption_tell_an_image_whatever_its_features(prepare):
    prepare("first", [("a", "a dog", "train"), ("b", "a cat", "train")])
    prepare("second", [("a", "a dog", "test"), ("b", "a cow", "test")], shape=(3, 3))
    known = seen.of_data(Dataset("first"), ["train"])
    dog, cow = Dataset("second").identities("test")
    assert known & seen.marks(dog, "a dog")
    assert not known & seen.marks(cow, "a cow")


def test_other_boxes_are_other_data(prepare):
    for out, box in (("a", 1.0), ("b", 1.0), ("c", 0.5)):
        prepare(out, [("x", "a dog", "train")], box=box)
    first, same, corrected = (Dataset(out).manifest["fingerprint"] for out in "abc")
    assert first == same != corrected


def test_only_data_for_fine_tuning_gets_a_val_split_from_its_training_images(prepare):
    rows = [(f"p{i}", "a dog", "test" if i < 10 else "train") for i in range(110)]
    prepare("own", rows)
    assert len(Dataset("own").references("train")) == 100
    prepare("data", rows, "--like", "starter", shape=(50, 768))
    dataset = Dataset("data")
    assert set(dataset.references("test")) == {f"p{i}" for i in range(10)}
    assert 3 <= len(dataset.references("val")) <= 20
    assert len(dataset.references("val")) + len(dataset.references("train")) == 100


def test_a_name_with_a_slash_imports_nothing(old, command):
    pathlib.Path("slashed.py").write_text("")
    edit_json(old / "run.json", lambda run: run["config"]["model"].update(name="slashed.x/y"))
    assert "cannot be imported" in command("evaluate", old, fails=True)
    assert "slashed" not in sys.modules


def test_a_backbone_is_trusted_if_the_user_names_it_and_not_if_the_data_does(old, prepare):
    source = {"backbone": "their_eyes.Eyes", "revision": "{}", "grid": 0, "regions": 2}
    pathlib.Path("their_eyes.py").write_text(
        "from cavp_jax.extend import Backbone\n"
        "class Eyes(Backbone):\n    shape = 2, 3\n    def __call__(self, photos): pass\n"
    )
    edit_json(old / "data/dataset.json", lambda data: data["features"].update(source=source))
    create(make_config(Run(old).config), "mine", Dataset(old / "data"))
    with pytest.raises(UserError, match="names plug-ins"):
        locate.open_run("mine")
    prepare("data", [("x", "a dog", "train")], "--backbone", "their_eyes.Eyes")
    del sys.modules["their_eyes"]
    assert locate.open_run("mine").features["source"] == source | {"resize": ""}


def test_a_source_with_new_weights_does_not_get_the_old_result(old, command, monkeypatch):
    def stop(*_):
        raise UserError("It would resume.")

    monkeypatch.setattr(resume, "open_dataset", stop)
    tuned = shutil.copytree(STORED / "format4", "tuned")
    source = Run(old.rename("format3"))
    config = make_config(Run(tuned).config)
    with pytest.raises(UserError, match="would resume"):
        train_and_evaluate(config, tuned)
    best = source.best["xe"]
    best.save(200, jax.tree.map(np.negative, best.latest().arrays), {"val_cider": 9.0})
    with pytest.raises(UserError, match="weights of format3 have changed"):
        train_and_evaluate(config, tuned)
    assert "would resume" in command("train", "--workdir", tuned, fails=True)


_SCRIPT = """
import flax.linen as nn
from script_parts import shift
SCALE = 2
UNUSED = 3
def helper(x):
    return [SCALE * shift(own) + 4 for own in x]
class Base(nn.Module):
    @property
    def size(self):
        return 5
class Net(Base):
    @nn.compact
    def __call__(self, x):
        return helper(x) + 6
"""


def test_a_scripts_plug_in_is_digested_with_what_it_uses(monkeypatch, tmp_path):
    def digest(edited=""):
        script = tmp_path / f"script{edited}.py"
        script.write_text(_SCRIPT.replace(edited or "99", "99"))
        exec(compile(script.read_text(), script, "exec"), names := {"__name__": "__main__"})
        monkeypatch.setattr(sys.modules["__main__"], "Net", names["Net"], raising=False)
        return plugins.source_digest("__main__.Net")

    (tmp_path / "script_parts.py").write_text("def shift(x): return x\n")
    first = digest()
    assert digest("3") == first
    assert len({first, *map(digest, "2456")}) == 5
    (tmp_path / "script_parts.py").write_text("def shift(x): return -x\n")
    assert digest() == first  # This process still runs the code that it loaded.
    del sys.modules["script_parts"]
    assert digest() != first


def test_a_digest_is_the_same_in_every_python():
    """Python 3.11 and 3.13 both gave these, the first of them with release 0.2.0."""
    pathlib.Path("quoting.py").write_text(
        "def f(x, w=0):\n    return f\"{x['a']!r:>{w}} {w=} é\\n\" 'b' f'{w:.2f}'\nclass C: pass\n",
        encoding="utf-8",
    )
    assert upgrade_digest("quoting.f", "08f544dc31b419e8") == plugins.source_digest("quoting.f")
    assert plugins.source_digest("quoting.f") == "b432576cbef66eb487c3"


@pytest.mark.parametrize("cause", ["init_from", "references", "captions"])
def test_old_scores_that_this_release_would_not_give_are_not_used(cause, old):
    assert Run(old).scores("xe", "test")
    french = "un été à la forêt"
    if cause == "init_from":
        edit_json(old / "run.json", lambda run: run["config"].update(init_from="starter"))
    elif cause == "references":
        edit_json(old / "data/test.json", lambda own: own.update({key: [french] for key in own}))
    else:
        shutil.rmtree(old / "data")
        assert Run(old).scores("xe", "test")
        (old / "captions/xe_test.json").write_text(json.dumps([{"caption": french}] * 2))
    assert Run(old).scores("xe", "test") is None


def test_runs_in_two_automatic_precisions_neither_pool_nor_share(old, monkeypatch):
    config, dataset = make_config(Run(old).config), Dataset(old / "data")
    first = create(config, "first", dataset)
    shared_config, shared = sharing.find(first, dataset)
    create(shared_config, shared, dataset)
    assert sharing.find(create(config, "same", dataset), dataset)[1] == shared
    monkeypatch.setenv("CAVP_JAX_PRECISION", "bfloat16")
    second = create(config, "second", dataset)
    assert first.identity != second.identity
    assert sharing.find(second, dataset)[1] != shared


def test_a_linked_tensorboard_folder_keeps_the_events_of_others(tmp_path):
    (board := tmp_path / "board").mkdir()
    (theirs := board / "events.out.tfevents.1.host").write_text("theirs")
    (tmp_path / "run").mkdir()
    (tmp_path / "run/tensorboard").symlink_to(board)
    MetricsLog(epath.Path("run"), 0).close()
    (ours,) = set(board.iterdir()) - {theirs}
    earlier = ours.rename(board / ours.name.replace("tfevents.", "tfevents.0"))
    MetricsLog(epath.Path("run"), 0).close()
    assert theirs.exists()
    assert not earlier.exists()


def test_a_damaged_file_in_a_folder_costs_no_other(tmp_path, logged):
    (folder := tmp_path / "mixed").mkdir()
    for name in ("a.h5", "a.parquet"):
        (folder / name).write_bytes(b"cut short")
    with h5py.File(folder / "b.h5", "w") as h5:
        h5["cat"] = np.ones((2, 3))
    Image.new("RGB", (4, 4)).save(folder / "dog.png")
    damaged, intact = read_features([folder])
    assert (damaged.where, intact.key) == (str(folder / "a.h5"), "cat")
    assert list(name_photos([folder])) == [folder / "dog.png"]
    assert "a.parquet cannot be read" in logged.text
    with pytest.raises(UserError, match="cannot be read"):
        name_photos([folder / "a.parquet"])
    with pytest.raises(UserError, match="cannot be read"):
        list(read_features([folder / "a.h5"]))
