"""From a run's settings to its phases."""

import dataclasses

import numpy as np

from cavp_jax.data.codec import VocabularyMap
from cavp_jax.data.dataset import Split
from cavp_jax.models.protocol import Model
from cavp_jax.settings import CrossEntropyPhase, Settings
from cavp_jax.training.cross_entropy import CrossEntropy
from cavp_jax.training.self_critical import SelfCritical
from cavp_jax.training.self_critical_paragraphs import ParagraphSelfCritical
from cavp_jax.training.steps import PhaseRunner, Setup


def make_phases(
    model: Model, split: Split, codec: VocabularyMap, settings: Settings, trim: bool = False
) -> dict[str, PhaseRunner]:
    """Builds the phases that have epochs, by name. Nothing is compiled yet.

    With `trim`, cross-entropy leaves out the rows and positions that this data would never fill.
    """
    setup = Setup(
        model,
        split,
        codec,
        settings.optimizer,
        settings.runtime,
        settings.seed,
        settings.data.train_images,
    )
    phases: dict[str, PhaseRunner] = {}
    if settings.xe.epochs:
        phases["xe"] = CrossEntropy(*_trimmed(setup, settings.xe) if trim else (setup, settings.xe))
    if settings.scst.epochs:
        kind = ParagraphSelfCritical if model.writes_paragraphs else SelfCritical
        phases["scst"] = kind(setup, settings.scst)
    return phases


def _trimmed(setup: Setup, xe: CrossEntropyPhase) -> tuple[Setup, CrossEntropyPhase]:
    corpus = setup.codec.corpus(setup.split)
    if not xe.auxiliary_weight:  # CAAG's draft may be as long as the limit.
        setup = setup._replace(codec=setup.codec.trimmed(corpus))
    most = int(np.diff(corpus.image_starts).max())
    return setup, dataclasses.replace(xe, captions=min(xe.captions, most))
