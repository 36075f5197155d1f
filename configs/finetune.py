"""The starter model, trained further on photographs of your own, in any language.

    cavp-jax prepare --captions captions.csv --images photos/ --like starter --out data/photos
    cavp-jax train --config=finetune

It suits a hundred to a few thousand photographs. docs/results.md has an example, with its cost.
"""

from ml_collections import ConfigDict

from cavp_jax import recipes
from cavp_jax.config import make_config


def get_config() -> ConfigDict:
    return make_config(
        recipes.FLICKR8K,
        {
            "label": "finetune",
            "init_from": "starter",
            "data": {"dir": "data/photos", "source": "", "min_count": 2, "max_words": 20},
            # A lower rate suits English a little better, but learns too little of a new language.
            "xe": {"epochs": 16, "batch_size": 10, "learning_rate": 3e-3},
            "scst.epochs": 0,
        },
    )
