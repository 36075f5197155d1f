"""Up-Down with CAAG on COCO, with three changes of ours to the paper's method.

    python -m cavp_jax.main --config=configs/coco_caag.py --download

Cost: 100 epochs, 177,000 steps. `cavp-jax check` estimates the hours.
The CAAG paper's test scores: BLEU-4 38.4, METEOR 28.6, ROUGE-L 58.6, CIDEr 128.8, SPICE 22.1.
Such scores are on bottom-up features, which --download does not make: see docs/data.md.
"""

from ml_collections import ConfigDict

from cavp_jax.config import make_config

# The CAAG paper's hyperparameters (Experiments: Datasets and Settings).
PAPER = {
    "data": {"dir": "data/coco", "source": "coco", "count_all_splits": True},
    "data.min_count": 5,
    "data.max_words": 16,
    "model": {"name": "updown", "hidden": 1000, "embedding": 1000, "attention": 512},
    "optimizer.name": "adam",
    "xe": {"batch_size": 64, "learning_rate": 5e-4},
    "scst": {"batch_size": 64, "learning_rate": 5e-5, "start_from": "best"},
    "scst.decay_rate": 0.1,
    "scst.decay_every": 50,
    "scst.decay_first": 0,
    "scst.reward.cider": 1.0,
    "decode.beam": 3,
    # The paper gives no epochs. The first phase has ImageCaptioning.pytorch's schedule.
    "xe.epochs": 30,
    "xe.decay_rate": 0.8,
    "xe.decay_every": 3,
    "scst.epochs": 70,
}
CAAG = {
    "caag": {"enabled": True, "attention": 512, "mix": 0.5},  # `mix` is λ of Eq. 8.
    # Three changes of ours, without which the head learns no language: see docs/departures.md.
    "caag.residual": True,
    "scst.draft": "greedy",
    "scst.auxiliary_gains_only": True,
}


def get_config() -> ConfigDict:
    return make_config(PAPER, CAAG, {"label": "updown_caag"})
