"""Tells from the references whether they are English, which the official scorers assume."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

import regex

from cavp_jax.data.text import tokenize

_SAMPLE = 2000  # References.
_ENGLISH_WORDS = frozenset("a the of with and on are to at for his her its".split())
# Common words of the languages that are written mostly with the letters of English.
_FOREIGN_WORDS = frozenset(
    """
    un une dun dans sur avec près des du et est les deux una unos unas uno con en y del sobre di che
    sul sulla nel um uma em dois amb els ein eine einem einen einer mit und auf der das im zwei een
    het op twee og och ett med til ja bir ve egy az cu pe yang dan dengan seorang sebuah sedang ang
    ng mga isang na ya wa kwenye katika kwa cha za juu seekor dua ke pada dari dalam itu met voor
    aan naar de la le el il los las por della den dem vor durch
    """.split()
)
_FOREIGN_LETTER = regex.compile(r"[\p{L}--[a-zàâçèéêîïñôû]]", regex.V1)  # English borrows these.
# METEOR takes any other letter for punctuation, and so matches such words letter by letter.
_OTHER_SCRIPT = regex.compile(r"[\p{L}--[A-Za-z\xaa-\u017f]]", regex.V1)


class Language(NamedTuple):
    is_english: bool
    has_other_script: bool  # Its letters go beyond those of Europe's Latin alphabets.


def language_of(references: Iterable[str]) -> Language:
    """Takes texts for English unless they show another language, so their style does not matter.

    They do if foreign words are over a tenth of all, and outnumber English's function words.
    """
    words = [word for text in itertools.islice(references, _SAMPLE) for word in tokenize(text)]
    english = sum(word in _ENGLISH_WORDS for word in words)
    foreign = [word for word in words if word in _FOREIGN_WORDS or _FOREIGN_LETTER.search(word)]
    other = sum(bool(_OTHER_SCRIPT.search(word)) for word in foreign)
    return Language(len(foreign) <= max(english, 0.1 * len(words)), other > 0.1 * len(words))
