"""CAAG, Table 1: the COCO test server.

    cavp-jax train --config=caag_table1:aoa_caag_server      # Or another row's name, or :all.
    cavp-jax table caag_table1 runs

A row has its title and the paper's figures. One that can be trained also has a name, and then what
it changes in AOA. docs/tables.md says where to put the scores that the server gives.
"""

from cavp_jax.tables.definition import COCO_SIZES, Row, Table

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
CAAG = {
    "caag": {"enabled": True, "attention": 512, "mix": 0.5},  # `mix` is λ of Eq. 8.
    "decode.beam": 3,
    # Three changes of ours, without which the head learns no language: see docs/departures.md.
    # A row's name with _literal after it trains the row without them.
    "caag.residual": True,
    "scst.draft": "greedy",
    "scst.auxiliary_gains_only": True,
}

TABLE = Table(
    "CAAG, Table 1: the COCO test server",
    (
        "Bleu_1/c5 Bleu_1/c40 Bleu_2/c5 Bleu_2/c40 Bleu_3/c5 Bleu_3/c40 Bleu_4/c5 "
        "Bleu_4/c40 METEOR/c5 METEOR/c40 ROUGE_L/c5 ROUGE_L/c40 CIDEr/c5 CIDEr/c40"
    ),
    [
        Row("Google NIC", "71.3 89.5 54.2 80.2 40.7 69.4 30.9 58.7 25.4 34.6 53.0 68.2 94.3 94.6"),
        Row("SCST", "78.1 93.7 61.9 86.0 47.0 75.9 35.2 64.5 27.0 35.5 56.3 70.7 114.7 116.7"),
        Row("Up-Down", "80.2 95.2 64.2 88.8 49.1 79.4 36.9 68.5 27.6 36.7 57.1 72.4 117.9 120.5"),
        Row("CAVP", "80.1 94.9 64.7 88.8 50.0 79.7 37.9 69.0 28.1 37.0 58.2 73.1 121.6 123.8"),
        Row("GCN-LSTM", "80.8 95.9 65.5 89.3 50.8 80.3 38.7 69.7 28.5 37.6 58.5 73.4 125.3 126.5"),
        Row("ETA", "81.2 95.0 65.5 89.0 50.9 80.4 38.9 70.2 28.6 38.0 58.6 73.9 122.1 124.4"),
        Row("SGAE", "81.0 95.3 65.6 89.5 50.7 80.4 38.5 69.7 28.2 37.2 58.6 73.6 123.8 126.5"),
        Row("AoANet", "81.0 95.0 65.8 89.6 51.4 81.3 39.4 71.2 29.1 38.5 58.9 74.5 126.9 129.6"),
        Row("GCN+HIP", "81.6 95.9 66.2 90.4 51.5 81.6 39.3 71.0 28.8 38.1 59.0 74.1 127.9 130.2"),
        Row(
            "AoANet+CAAG",
            "81.1 95.7 66.4 90.5 51.7 82.3 39.6 72.0 29.2 38.6 59.2 74.7 128.3 130.7",
            "aoa_caag_server",
            [CAAG, {"data.train_splits": ("train", "test"), "evaluation.splits": ("val",)}],
        ),
    ],
    recipe=AOA,
    data=COCO_SIZES,
    note="The paper's AoANet+CAAG is an ensemble of four models. A run of its row is one model.",
)
get_config = TABLE.config
