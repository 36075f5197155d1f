"""Up-Down, CAVP and CAAG on all of COCO, with its annotated objects as the regions.

    cavp-jax train --config=coco_objects_table:all --download      # Or one row's name.
    cavp-jax table coco_objects_table runs

Every row has the same epochs and widths. The regions are annotations and the models are small, so
the scores, which docs/results.md gives, do not compare with the papers'.
"""

from cavp_jax import Row, Table, recipes

UPDOWN = {"model.name": "updown"}
LITERAL_CAAG = recipes.LITERAL_CAAG | {"caag.attention": 96}
OUR_CAAG = recipes.RESIDUAL_CAAG | {"caag.attention": 96}

TABLE = Table(
    "Up-Down, CAVP and CAAG on COCO's annotated objects",
    "Bleu_4 METEOR ROUGE_L CIDEr",
    [
        Row("Up-Down", name="objects_updown", layers=[UPDOWN]),
        Row("CAVP", name="objects_cavp"),
        Row("Up-Down+CAAG", name="objects_caag", layers=[UPDOWN, LITERAL_CAAG]),
        Row(
            "Up-Down+CAAG, with its head pre-trained",
            name="objects_caag_pretrained",
            layers=[UPDOWN, LITERAL_CAAG, {"xe.auxiliary_weight": 1.0}],
        ),
        Row("Up-Down+our CAAG", name="objects_our_caag", layers=[UPDOWN, OUR_CAAG]),
        Row(
            "Up-Down+our CAAG-P",
            name="objects_our_caag_p",
            layers=[UPDOWN, OUR_CAAG, {"caag.mix": 0.0}],
        ),
    ],
    recipe=recipes.COCO_OBJECTS,
)
get_config = TABLE.config
