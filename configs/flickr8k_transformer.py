"""A small Transformer on Flickr8k's DINOv2 features.

    cavp-jax train --config=flickr8k_transformer --download

Cost: about 90 minutes on one slow CPU core.
"""

from ml_collections import ConfigDict

from cavp_jax import recipes
from cavp_jax.config import make_config


def get_config() -> ConfigDict:
    return make_config(
        recipes.FLICKR8K,
        {
            "label": "flickr8k_transformer",
            "model": {
                "name": "transformer",
                "attention_heads": 4,
                "encoder_layers": 1,
                "decoder_layers": 2,
                "dropout": 0.25,
                "feature_dropout": 0.2,
            },
            "optimizer": {"weight_decay": 0.2, "projection_rate": 1.0, "average": 0.998},
            "xe": {
                "epochs": 18,
                "learning_rate": 1e-3,
                "warmup_steps": 200,
                "label_smoothing": 0.1,
            },
            "scst": {"epochs": 3, "learning_rate": 1.5e-4, "sampler": "random"},
            "evaluation.validation_beam": 1,
        },
    )
