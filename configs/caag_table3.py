"""CAAG, Table 3: ablations.

    cavp-jax train --config=caag_table3:updown_caag      # Or another row's name, or :all.
    cavp-jax table caag_table3 runs

A row has its title and the paper's figures. One that can be trained also has a name, and then what
it changes in PAPER.
"""

from cavp_jax.tables.definition import COCO_SIZES, Row, Table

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
    # A row's name with _literal after it trains the row without them.
    "caag.residual": True,
    "scst.draft": "greedy",
    "scst.auxiliary_gains_only": True,
}

TABLE = Table(
    "CAAG, Table 3: ablations",
    "Bleu_4 METEOR ROUGE_L CIDEr SPICE",
    [
        Row("Base", "36.9 28.0 57.5 123.4 21.5", "caag_base"),
        Row("+RD", "37.8 28.2 57.9 125.3 21.7"),
        Row("+CAAG-P", "38.1 28.4 58.4 126.7 21.7", "updown_caag_p", [CAAG, {"caag.mix": 0.0}]),
        Row(
            "+CAAG-C",
            "38.2 28.5 58.4 127.2 21.8",
            "updown_caag_c",
            [CAAG, {"scst.auxiliary_advantage": False}],
        ),
        Row("+CAAG-H", "38.3 28.5 58.5 127.5 22.0", "updown_caag_h", [CAAG, {"caag.hard": True}]),
        Row("+CAAG", "38.4 28.6 58.6 128.8 22.1", "updown_caag", [CAAG]),
    ],
    recipe=PAPER,
    data=COCO_SIZES,
)
get_config = TABLE.config
