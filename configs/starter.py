"""The starter model, which comes with the package: a small CAVP on SigLIP's features.

    cavp-jax train --config=starter --data data/starter
    cavp-jax export runs/starter --dtype float16 --out my_starter

cavp_jax/starter/README.md gives its data, cost and scores. With --download, the same recipe trains
on all of COCO.
"""

from ml_collections import ConfigDict

from cavp_jax import recipes
from cavp_jax.config import make_config


def get_config() -> ConfigDict:
    return make_config(
        recipes.SMALL,
        recipes.STARTER,
        {
            "label": "starter",
            "data": {"dir": "data/starter", "source": "coco", "backbone": "siglip", "grid": 7},
            "optimizer.weight_decay": 0.1,
            "xe": {"epochs": 9, "label_smoothing": 0.1},
            "scst.epochs": 3,
            "decode": {"beam": 10, "fit_weight": 8.0},
        },
    )
