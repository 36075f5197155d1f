"""Up-Down on Flickr8k's SigLIP 2 (large) features.

    cavp-jax train --config=flickr8k_siglip2_large --download

Cost: about 30 minutes of training on one slow CPU core. Before that, extracting the features takes
under a minute on a GPU, and hours on a laptop.
"""

from ml_collections import ConfigDict

from cavp_jax import recipes
from cavp_jax.config import make_config


def get_config() -> ConfigDict:
    return make_config(
        recipes.FLICKR8K,
        {
            "label": "flickr8k_siglip2_large",
            "data": {"dir": "data/flickr8k_siglip", "backbone": "siglip2-large"},
            "model.name": "updown",
            "xe.epochs": 5,
            "scst.epochs": 3,
        },
    )
