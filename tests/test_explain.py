"""What an explanation tells its reader, beyond where the model looked."""

import dataclasses
from xml.etree import ElementTree

import numpy as np
from PIL import Image

from cavp_jax.explain import attention
from cavp_jax.explain.explanation import Explanation


def shown(explained, folder):
    """Returns the text of the page, and that of the figure."""
    folder.mkdir()
    for name in ("page.html", "figure.svg"):
        Explanation([explained]).save(folder / name)
    texts = ElementTree.parse(folder / "figure.svg").iterfind(".//{*}text")
    return (folder / "page.html").read_text(), " ".join(node.text or "" for node in texts)


def test_a_doubtful_caption_is_marked_and_the_choice_is_explained(tmp_path):
    heads = {"single": np.ones((1, 1)), "composition": np.ones((1, 1)), "output": np.eye(3)[[1]]}
    steps = attention.sentence_steps(["dog"], heads, np.float32([[0, 0, 0.5, 1]]), ())
    sure = attention.ExplainedCaption("a", Image.new("RGB", (8, 8)), "dog", "Dog.", [steps], 0.0314)
    page, figure = shown(sure, tmp_path / "sure")
    assert "Doubtful" not in page + figure
    assert "got all the weight" in page
    assert "chose composition, 100%" in figure
    assert "the output head weighed most" in figure
    for text in shown(dataclasses.replace(sure, doubtful=True), tmp_path / "doubtful"):
        assert "Doubtful: its fit is only 0.031." in text
