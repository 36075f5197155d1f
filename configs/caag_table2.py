"""CAAG, Table 2: the COCO Karpathy test split.

    cavp-jax train --config=caag_table2:aoa_caag      # Or another row's name, or :all.
    cavp-jax table caag_table2 runs

A row has its title and the paper's figures. One that can be trained also has a name, and then the
layers of its config.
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
    "decode.beam": 3,
    # Three changes of ours, without which the head learns no language: see docs/departures.md.
    # A row's name with _literal after it trains the row without them.
    "caag.residual": True,
    "scst.draft": "greedy",
    "scst.auxiliary_gains_only": True,
}
ATT2ALL = {"model": {"name": "att2all", "hidden": 512, "embedding": 512, "attention": 512}}
# AoANet's own widths and schedule, as ImageCaptioning.pytorch has them. The CAAG paper gives none.
AOA = {
    "data": {"dir": "data/coco", "source": "coco", "count_all_splits": True},
    "model": {"name": "aoa", "hidden": 1024, "embedding": 1024, "attention_heads": 8, "layers": 6},
    "xe": {"epochs": 25, "batch_size": 10, "learning_rate": 2e-4},
    "xe.decay_rate": 0.8,
    "xe.decay_every": 3,
    "xe.label_smoothing": 0.2,
    "xe.sampling_cap": 0.5,
    "scst": {"epochs": 15, "batch_size": 10, "learning_rate": 2e-5, "start_from": "best"},
    "scst.schedule": "plateau",  # Halve the rate after 3 epochs with no better validation score.
    "scst.decay_rate": 0.5,
    "scst.decay_every": 3,
}

TABLE = Table(
    "CAAG, Table 2: the COCO Karpathy test split",
    "Bleu_4 METEOR ROUGE_L CIDEr SPICE",
    [
        Row("SCST(Att2all)", "34.2 26.7 55.7 114.0 -"),
        Row("Up-Down", "36.3 27.7 56.9 120.1 21.4"),
        Row("CAVP", "38.6 28.3 58.5 126.3 21.6"),
        Row("GCN-LSTM", "38.3 28.6 58.5 128.7 22.1"),
        Row("LBPF", "38.3 28.5 58.4 127.6 22.0"),
        Row("SGAE", "38.4 28.4 58.6 127.8 22.1"),
        Row("GCN+HIP", "39.1 28.9 59.2 130.6 22.3"),
        Row("ETA", "39.3 28.8 58.9 126.6 22.7"),
        Row("AoANet", "39.1 29.2 58.8 129.8 22.4"),
        Row("Att2all+CAAG", "36.7 27.9 57.1 121.7 21.4", "att2all_caag", [PAPER, ATT2ALL, CAAG]),
        Row("Up-Down+CAAG", "38.4 28.6 58.6 128.8 22.1", "updown_caag", [PAPER, CAAG]),
        Row("AoANet+CAAG", "39.4 29.5 59.2 132.2 22.8", "aoa_caag", [AOA, CAAG]),
    ],
    data=COCO_SIZES,
)
get_config = TABLE.config
