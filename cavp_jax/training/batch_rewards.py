"""The reward of a batch's captions, each against its own image's references."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float

from cavp_jax.data.batches import Batch
from cavp_jax.data.codec import VocabularyMap
from cavp_jax.data.dataset import Split
from cavp_jax.decoding.sentence import Captions
from cavp_jax.metrics.rewards import Reward, RewardImages
from cavp_jax.settings import RewardWeights
from cavp_jax.vision.text_tower import TextTower

RewardFunction = Callable[[Captions], Float[np.ndarray, "images rows *sentences"]]


class BatchRewards:
    """Scores whole captions or, with `by_sentence`, sentence i against reference sentence i."""

    def __init__(
        self, split: Split, codec: VocabularyMap, weights: RewardWeights, by_sentence: bool = False
    ) -> None:
        self._split = split
        self._codec = codec
        self._by_sentence = by_sentence
        self._keys = list(split.references)
        dataset = split.dataset
        fit = TextTower.of(dataset.features, dataset.folder).fit if weights.fit else None
        documents = split.corpus.by_sentence() if by_sentence else split.corpus.by_image()
        stored = not by_sentence and tuple(split.names) == ("train",)
        frequencies = dataset.frequencies() if stored else documents.frequencies()
        self._reward = Reward(weights, documents, frequencies, codec.word, fit)

    def against(self, batch: Batch) -> RewardFunction:
        """Digests the batch's references. Call it while the devices are still decoding."""
        # (images, parts): the document of each caption, or of each sentence; −1 for padding.
        documents = batch.images[:, None]
        if self._by_sentence:
            first = self._split.corpus.caption_starts[batch.captions]
            live = batch.targets.live[:, 0]
            documents = np.where(live, first + np.arange(live.shape[1]), -1)
        real = documents >= 0
        owners = np.nonzero(real)[0]
        regions = batch.regions.mask.sum(-1)
        images = RewardImages(
            keys=[self._keys[batch.images[image]] for image in owners],
            features=[batch.regions.features[image, : regions[image]] for image in owners],
        )
        scorer = self._reward.against(documents[real], images)
        places = np.where(real, real.cumsum().reshape(real.shape) - 1, -1)  # Among the scorer's.

        def reward_of(captions: Captions) -> Float[np.ndarray, "images rows *sentences"]:
            rows = captions.tokens.shape[1]
            place = np.repeat(places[:, None], rows, axis=1)
            tokens = np.asarray(captions.tokens).reshape(*place.shape, -1)
            scored = place >= 0
            rewards = np.zeros(place.shape, np.float32)
            if scored.any():
                rewards[scored] = scorer(self._codec.texts(tokens[scored]), place[scored])
            by_sentence = captions.live.reshape(len(place), rows, -1).shape
            return np.broadcast_to(rewards, by_sentence).reshape(captions.live.shape)

        return reward_of
