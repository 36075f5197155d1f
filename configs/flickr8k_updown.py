"""Up-Down with the widths and schedule of flickr8k_cavp.

    cavp-jax train --config=flickr8k_updown --download

Cost: about 12 minutes on one fast CPU core.
"""

from ml_collections import ConfigDict

from cavp_jax import recipes
from cavp_jax.config import make_config


def get_config() -> ConfigDict:
    return make_config(recipes.FLICKR8K, {"label": "flickr8k_updown", "model.name": "updown"})
