"""CAVP on all of COCO, with its annotated objects as the regions: 2.6M parameters.

    python -m cavp_jax.main --config=configs/coco_objects.py --download

It needs no photographs, and a laptop trains it in a few hours. The method is the papers': samples
drawn at random, and a greedy baseline. The regions are annotations and the model is small, so its
scores, which docs/results.md gives, do not compare with the papers'.
"""

from ml_collections import ConfigDict

from cavp_jax import recipes
from cavp_jax.config import make_config


def get_config() -> ConfigDict:
    return make_config(recipes.COCO_OBJECTS, {"label": "objects_cavp"})
