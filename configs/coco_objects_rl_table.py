"""Objectives for the second phase, from one cross-entropy Up-Down on COCO's annotated objects.

    cavp-jax train --config=coco_objects_rl_table:all --download --seeds 0 1    # Or one row's name.
    cavp-jax table coco_objects_rl_table runs

The last three rows ask the papers' question again, under the best objective.
"""

from cavp_jax import Row, Table, recipes

NO_RL = {"scst.epochs": 0}
MEAN = {"scst.baseline": "mean"}
GRPO = {"scst": {"baseline": "standardized", "losses": ("clipped", "kl")}}
BEAMS = {"scst": {"sampler": "beam", "samples": 10, "length_penalty": 0.0, "learning_rate": 3e-4}}
BEST = recipes.BEST_OBJECTIVE
CAVP = {"model.name": "cavp"}
WITH_ITS_HEAD = {"scst.losses": (*BEST["scst"]["losses"], "auxiliary")}

TABLE = Table(
    "Objectives on COCO's annotated objects",
    "Bleu_4 METEOR ROUGE_L CIDEr",
    [
        Row("Cross-entropy", name="rl_none", layers=[NO_RL]),
        Row("Consensus decoding", name="rl_consensus", layers=[NO_RL, {"decode.consensus": 256}]),
        Row("The papers' method", name="rl_papers"),
        Row("The mean baseline", name="rl_mean", layers=[MEAN]),
        Row("GRPO with KL", name="rl_grpo", layers=[GRPO]),
        Row("Beam search's captions", name="rl_beams", layers=[MEAN, BEAMS]),
        Row("Our best", name="rl_best", layers=[BEST]),
        Row("Our best, for CAVP", name="rl_cavp", layers=[BEST, CAVP]),
        Row(
            "The same, with slower projections",
            name="rl_cavp_projections",
            layers=[BEST, CAVP, {"optimizer.projection_rate": 0.15}],
        ),
        Row(
            "Our best, for Up-Down+our CAAG",
            name="rl_caag",
            layers=[BEST, recipes.RESIDUAL_CAAG, {"caag.attention": 96}, WITH_ITS_HEAD],
        ),
    ],
    # All rows validate alike, so that those of one model share their cross-entropy phase.
    recipe=recipes.COCO_OBJECTS | {"model.name": "updown", "evaluation.validation_beam": 3},
)
get_config = TABLE.config
