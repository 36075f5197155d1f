"""A stand-in for paragraphs: Flickr8k captions, joined.

    cavp-jax train --config=flickr8k_paragraphs:flickr8k_hierarchical
    cavp-jax table flickr8k_paragraphs runs

docs/paragraphs.md says how to prepare the data.
"""

from cavp_jax import Row, Table, recipes

JOINED = {
    "data": {"dir": "data/flickr8k_paragraphs", "max_words": 20},
    "xe": {"epochs": 5, "captions": 1},
    "scst.epochs": 0,
    "decode.length_penalty": 0.0,
}

TABLE = Table(
    "A stand-in for paragraphs: Flickr8k captions, joined",
    "METEOR CIDEr Bleu_1 Bleu_2 Bleu_3 Bleu_4",
    [
        Row("Sentence CAVP", name="flickr8k_flat", layers=[JOINED, {"data.max_words": 80}]),
        Row(
            "Hierarchical CAVP",
            name="flickr8k_hierarchical",
            layers=[JOINED, {"model.name": "hierarchical"}],
        ),
    ],
    recipe=recipes.SMALL,
)
get_config = TABLE.config
