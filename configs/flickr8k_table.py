"""Up-Down and CAVP on Flickr8k, with and without CAAG.

    cavp-jax train --config=flickr8k_table:flickr8k_cavp_caag      # and so for each named row
    cavp-jax table flickr8k_table runs

Every row has the same epochs and widths. Up-Down is CAVP's single head alone. Seeds differ about as
much as rows do, so train them with :all --seeds 0 1 2.
"""

from ml_collections import ConfigDict

from cavp_jax.tables.definition import Row, Table

TABLE = Table(
    "Up-Down and CAVP on Flickr8k, with and without CAAG",
    "Bleu_1 Bleu_4 METEOR ROUGE_L CIDEr",
    [
        Row("Up-Down", name="flickr8k_updown"),
        Row("Up-Down+CAAG", name="flickr8k_updown_caag"),
        Row("Up-Down+CAAG-P", name="flickr8k_updown_caag_p"),
        Row("CAVP without its context head", name="flickr8k_cavp_last"),
        Row("CAVP", name="flickr8k_cavp"),
        Row("CAVP+CAAG", name="flickr8k_cavp_caag"),
    ],
)


def get_config(row: str = "") -> ConfigDict:
    return TABLE.config(row)
