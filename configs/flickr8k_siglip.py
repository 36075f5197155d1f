"""Our highest score on Flickr8k: Up-Down on SigLIP 2's features.

    cavp-jax train --config=flickr8k_siglip --download

Cost: about 30 minutes of training on one slow CPU core. Before that, extracting the features takes
under a minute on a GPU, and hours on a laptop. Expect a test CIDEr of about 84 (docs/results.md).
"""

from ml_collections import ConfigDict

from cavp_jax import recipes
from cavp_jax.config import make_config


def get_config() -> ConfigDict:
    return make_config(
        recipes.FLICKR8K,
        {
            "label": "flickr8k_siglip",
            "data": {"dir": "data/flickr8k_siglip", "source": "flickr8k-siglip"},
            "model.name": "updown",
            "xe.epochs": 5,
            "scst.epochs": 3,
        },
    )
