"""SmolVLM's adapters, trained on photographs of your own, with sentences or paragraphs.

    cavp-jax prepare --captions captions.csv --images photos/ --like smolvlm --out data/smolvlm
    cavp-jax train --config=finetune_smolvlm

For the larger model, give `--like smolvlm-500m` and `--config.model.name=smolvlm-500m`.
docs/smolvlm.md has self-critical training and CAAG.
"""

from ml_collections import ConfigDict

from cavp_jax import recipes
from cavp_jax.config import make_config


def get_config() -> ConfigDict:
    return make_config(recipes.SMOLVLM, {"label": "finetune_smolvlm", "data.dir": "data/smolvlm"})
