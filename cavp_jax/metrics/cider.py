"""CIDEr-D for a whole batch at once, on n-grams packed into integers.

For n = 1…4 an n-gram weighs count · (log N − log max(1, df)). A candidate scores 10 × the mean,
over references and n, of Σ min(w_c, w_r) w_r / (‖w_c‖ ‖w_r‖) × exp(−Δ² / 72), where Δ is the
difference in their numbers of bigrams.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, UInt64

from cavp_jax.data.corpus import ORDERS, Frequencies, Indices, Texts, first_of_run, offsets, ranges

# Scores candidates, given the document that each one belongs to.
Scorer = Callable[[Texts, Indices], Float[np.ndarray, " texts"]]

Grams = UInt64[np.ndarray, " grams"]

_ODD = np.uint64(0x9E3779B97F4A7C15)  # Multiplying by it shuffles the 64-bit integers one to one.


class _Table:
    """A hash table of n-grams. A binary search among COCO's would miss the cache at most steps."""

    def __init__(self, grams: Grams) -> None:
        hashes = grams * _ODD
        self.order = hashes.argsort()  # The n-gram at each place.
        self._hashes = np.append(hashes[self.order], np.uint64(2**64 - 1))  # It ends every search.
        bits = len(grams).bit_length() + 1
        self._shift = np.uint64(64 - bits)
        buckets = np.bincount((hashes >> self._shift).astype(int), minlength=2**bits)
        self._starts = offsets(buckets).astype(np.int32)

    def find(self, grams: Grams) -> tuple[Indices, Bool[np.ndarray, " grams"]]:
        """Returns each n-gram's place in the table, and whether it is there."""
        hashes = grams * _ODD
        places = self._starts[(hashes >> self._shift).view(np.int64)].astype(np.int64)
        early = np.flatnonzero(self._hashes[places] < hashes)
        while len(early):
            places[early] += 1
            early = early[self._hashes[places[early]] < hashes[early]]
        return places, (self._hashes[places] == hashes) & (places < len(self.order))


class _Vectors(NamedTuple):
    """Texts as sparse tf-idf vectors: an entry for each distinct n-gram of each text."""

    gram: Indices  # Its number. Entries are sorted by it, then by text.
    text: Indices
    weight: Float[np.ndarray, " entries"]
    unit: Float[np.ndarray, " entries"]  # 1 / the norm of the entry's text, for the entry's n.
    bigrams: Indices  # In each text.
    rare: Grams  # The n-grams that the table lacks, sorted. Their numbers follow the table's.


def _find(ordered: np.ndarray, values: np.ndarray) -> tuple[Indices, np.ndarray]:
    """Returns where each value is in a sorted array, and whether it is there."""
    if not len(ordered):
        return np.zeros(len(values), int), np.zeros(len(values), bool)
    index = np.minimum(ordered.searchsorted(values), len(ordered) - 1)
    return index, ordered[index] == values


class CiderD:
    """CIDEr-D with fixed document frequencies, such as those of the training split."""

    def __init__(self, frequencies: Frequencies) -> None:
        self._table = _Table(frequencies.grams)
        # The last count stands for every n-gram that the table lacks.
        counts = np.append(frequencies.counts[self._table.order], np.int64(1))
        self._idf = np.log(max(frequencies.documents, 1)) - np.log(counts)

    def _vectors(self, texts: Texts, numbered: Grams) -> _Vectors:
        """Computes tf-idf vectors. `numbered` are rare n-grams that already have their numbers."""
        grams, owner = texts.ngrams()
        numbers, known = self._table.find(grams)
        unknown = np.flatnonzero(~known)
        rare, which = np.unique(grams[unknown], return_inverse=True)
        place, has_number = _find(numbered, rare)
        place = np.where(has_number, place, len(numbered) + np.arange(len(rare)))
        numbers[unknown] = len(self._idf) + place[which]

        # A cell is one text's n-grams of one length.
        cell = owner * ORDERS + (grams >= 2**16) + (grams >= 2**32) + (grams >= 2**48)
        pairs = np.sort(numbers << 32 | cell)
        starts = np.flatnonzero(first_of_run(pairs))
        counts = np.diff(starts, append=len(pairs))
        pairs = pairs[starts]
        gram, cell = pairs >> 32, pairs & 0xFFFFFFFF
        weight = counts * self._idf.take(gram, mode="clip")
        norm = np.sqrt(np.bincount(cell, weight * weight))
        unit = 1 / np.where(norm > 0, norm, 1)
        bigrams = np.maximum(texts.lengths - 1, 0)
        return _Vectors(gram, cell // ORDERS, weight, unit[cell], bigrams, rare)

    def against(self, references: Texts, counts: Indices) -> Scorer:
        """Returns a scorer for documents with these references, `counts[i]` for document i."""
        truth = self._vectors(references, np.zeros(0, np.uint64))
        documents = len(counts)
        keys = truth.gram * documents + np.repeat(np.arange(documents), counts)[truth.text]
        bounds = np.append(np.flatnonzero(first_of_run(keys)), len(keys))
        keys = keys[bounds[:-1]]
        scaled = truth.weight * truth.unit
        their_bigrams = truth.bigrams[truth.text]

        def score(candidates: Texts, document: Indices) -> Float[np.ndarray, " texts"]:
            written = self._vectors(candidates, truth.rare)
            group, found = _find(keys, written.gram * documents + document[written.text])
            entries = np.flatnonzero(found)
            first, last = bounds[group[entries]], bounds[group[entries] + 1]
            # One term for each n-gram that a candidate has in common with one of its references.
            mine, theirs = np.repeat(entries, last - first), ranges(first, last)
            text = written.text[mine]
            gap = np.abs(written.bigrams[text] - their_bigrams[theirs])
            penalties = np.exp(np.arange(gap.max(initial=0) + 1) ** 2 / -72)
            terms = np.minimum(written.weight[mine], truth.weight[theirs]) * written.unit[mine]
            terms *= scaled[theirs] * penalties[gap]
            return np.bincount(text, terms, len(document)) * (10 / ORDERS) / counts[document]

        return score
