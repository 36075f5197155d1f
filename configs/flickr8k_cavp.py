"""CAVP on Flickr8k's DINOv2 features, small enough for a laptop.

    cavp-jax train --config=flickr8k_cavp --download

Cost: about 18 minutes on one fast CPU core.
"""

from ml_collections import ConfigDict

from cavp_jax import recipes
from cavp_jax.config import make_config


def get_config() -> ConfigDict:
    return make_config(recipes.FLICKR8K, {"label": "flickr8k_cavp"})
