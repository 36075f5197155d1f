"""The trainable rows of all tables. A row's name is its runs' `config.label`."""

from cavp_jax.recipes import (
    AOA,
    ATT2ALL,
    CAAG,
    CAAG_UPDOWN,
    CAVP_WIDTHS,
    COCO,
    FLICKR8K,
    STANFORD,
    Layer,
)


def _reward(**weights: float) -> Layer:
    return {"scst.reward": {"cider": 0.0} | weights}


_UPDOWN = {"model.name": "updown"}
_LAST = {"model.context": "last"}
_UPDOWN_CAAG = [COCO, CAAG_UPDOWN, CAAG]
# A flat model writes a paragraph as one sentence of 6 × 30 words. The paper compares the flat rows
# with its cross-entropy row, so they have no self-critical phase.
_FLAT = {"model.name": "cavp", "data.max_words": 180, "scst.epochs": 0}
_SMALL_CAAG = {"caag.attention": 256}
_JOINED = {
    "data": {"dir": "data/flickr8k_paragraphs", "source": "", "max_words": 20},
    "xe": {"epochs": 5, "captions": 1},
    "scst.epochs": 0,
    "decode.length_penalty": 0.0,
}

ROWS: dict[str, list[Layer]] = {
    # The CAVP paper's sentences.
    "cavp": [COCO],
    "updown": [COCO, CAVP_WIDTHS, _UPDOWN],
    "cavp_scratch": [COCO, _LAST],
    "cavp_cloning": [COCO, _LAST, {"xe.cloning_weight": 1.0}],
    "cavp_non_sharing": [COCO, {"model.lstms": "context"}],
    "cavp_bleu": [COCO, _reward(bleu4=1.0)],
    "cavp_rouge": [COCO, _reward(rouge_l=1.0)],
    "cavp_meteor": [COCO, _reward(meteor=1.0)],
    "cavp_spider": [COCO, _reward(cider=0.5, spice=0.5)],
    # Its paragraphs.
    "single_policy": [STANFORD, _FLAT, _UPDOWN],
    "sentence_cavp": [STANFORD, _FLAT],
    "hierarchical_xe": [STANFORD, {"scst.epochs": 0}],
    "hierarchical_cider": [STANFORD],
    "hierarchical_bleu": [STANFORD, _reward(bleu4=1.0)],
    # The CAAG paper.
    "caag_base": [COCO, CAAG_UPDOWN],
    "updown_caag": _UPDOWN_CAAG,
    "updown_caag_p": [*_UPDOWN_CAAG, {"caag.mix": 0.0}],
    "updown_caag_c": [*_UPDOWN_CAAG, {"scst.auxiliary_advantage": False}],
    "updown_caag_h": [*_UPDOWN_CAAG, {"caag.hard": True}],
    "att2all_caag": [COCO, ATT2ALL, CAAG],
    "aoa_caag": [COCO, AOA, CAAG],
    "aoa_caag_server": [
        *(COCO, AOA, CAAG),
        {"data.train_splits": ("train", "test"), "evaluation.splits": ("val",)},
    ],
    # Ours, on Flickr8k.
    "flickr8k_updown": [FLICKR8K, _UPDOWN],
    "flickr8k_updown_caag": [FLICKR8K, _UPDOWN, CAAG, _SMALL_CAAG],
    "flickr8k_updown_caag_p": [FLICKR8K, _UPDOWN, CAAG, _SMALL_CAAG, {"caag.mix": 0.0}],
    "flickr8k_cavp_last": [FLICKR8K, _LAST],
    "flickr8k_cavp": [FLICKR8K],
    "flickr8k_cavp_caag": [FLICKR8K, CAAG, _SMALL_CAAG],
    "flickr8k_flat": [FLICKR8K, _JOINED, {"data.max_words": 80}],
    "flickr8k_hierarchical": [FLICKR8K, _JOINED, {"model.name": "hierarchical"}],
}
