"""Captions as a page or a figure shows them, with the doubtful ones marked."""

import logging
from collections.abc import Sequence

from cavp_jax.errors import UserError
from cavp_jax.tables.systems import Trial, dataset_of
from cavp_jax.vision.scored_images import ScoredImages


def marked_captions(trial: Trial, keys: Sequence[str]) -> dict[str, str]:
    """Returns the trial's captions of these images."""
    doubtful = set(trial.record.get("doubtful") or ())
    if trial.record.get("doubtful") is None and trial.run and trial.run.settings.decode.fit_weight:
        try:
            fits = zip(keys, _fits(trial, keys), strict=True)
            doubtful |= {key for key, fit in fits if fit < trial.run.settings.decode.least_fit}
        except UserError as error:
            logging.getLogger(__name__).warning(f"No doubtful caption can be marked. {error}")
    return {key: trial.record["captions"][key] + " (doubtful)" * (key in doubtful) for key in keys}


def _fits(trial: Trial, keys: Sequence[str]) -> Sequence[float]:
    """Computes the fits, for scores that were stored without the list of doubtful captions."""
    dataset = dataset_of(trial.run)
    if not dataset:
        raise UserError(f"The data of {trial.name} is gone.")
    captions = [trial.record["captions"][key] for key in keys]
    return ScoredImages(dataset.split(trial.split)).fit(keys, captions)[1]
