"""From a model's lower-case words to a sentence, written as the training captions are."""

import collections
import dataclasses
import itertools
from collections.abc import Sequence

import regex

from cavp_jax.data.text import FULL_STOP, Vocabulary, token_of, unspaced, written_words

_SAMPLE = 50_000  # Captions.
_CLOSING = regex.compile(r"(\p{Sentence_Terminal}?)[\s\"'”’»」)]*$")
_JOINTS = {"-": "-", "/": "/", ",": ", ", "，": "，", "、": "、"}

Votes = collections.defaultdict[str, collections.Counter[str]]


@dataclasses.dataclass(frozen=True)
class Style:
    """What most of the captions do. The defaults are for a run that has not stored one."""

    capitalized: bool = True
    closing: str = "."
    spellings: dict[str, str] = dataclasses.field(default_factory=dict)  # {"hund": "Hund"}
    joints: dict[str, str] = dataclasses.field(default_factory=dict)  # {"t shirt": "-"}

    @classmethod
    def learn(cls, captions: Sequence[str], vocabulary: Vocabulary) -> "Style":
        spellings, joints = Votes(collections.Counter), Votes(collections.Counter)
        closings, capitals = collections.Counter[str](), 0
        for caption in captions[:: 1 + len(captions) // _SAMPLE]:
            words = written_words(caption, vocabulary.units)
            closings[_CLOSING.search(caption)[1]] += 1  # type: ignore[index]
            if words:
                capitals += words[0][0][0].isupper() - words[0][0][0].islower()
                _vote(spellings, words[0][0], opens_sentence=True)
            for before, word in itertools.pairwise(words):
                gap = word.string[before.end() : word.start()]
                _vote(spellings, word[0], opens_sentence=bool(_CLOSING.search(gap)[1]))  # type: ignore[index]
                is_dash = gap.strip() == "-" and gap != "-"
                joint = " " if is_dash else _JOINTS.get(gap.strip(), " ")
                joints[f"{token_of(before[0])} {token_of(word[0])}"][joint] += 1
        known = vocabulary.index
        return cls(
            capitalized=capitals > 0,
            closing=max(closings, key=closings.__getitem__, default=""),
            spellings={
                token: spelling
                for token, spelling in _winners(spellings, least=1).items()
                if token in known and spelling != token
            },
            joints={
                pair: joint
                for pair, joint in _winners(joints, least=2).items()
                if joint != " " and all(token in known for token in pair.split())
            },
        )

    def write(self, caption: str) -> str:
        """`caption` has spaces between its tokens. A paragraph has a stop after each sentence."""
        sentences = regex.split(rf"\{FULL_STOP}(?: |$)", caption)
        return unspaced(
            " ".join(self._sentence(text.split()) for text in sentences if text.strip())
        )

    def _sentence(self, tokens: list[str]) -> str:
        text = self.spellings.get(tokens[0], tokens[0])
        for before, token in itertools.pairwise(tokens):
            text += self.joints.get(f"{before} {token}", " ") + self.spellings.get(token, token)
        return (text[0].title() + text[1:] if self.capitalized else text) + self.closing


def _vote(spellings: Votes, word: str, opens_sentence: bool) -> None:
    """A sentence's first word has a capital anyway, so its spelling counts for little."""
    if opens_sentence:
        spellings[token_of(word)][word if word[1:2].isupper() else word[0].lower() + word[1:]] += 1
    else:
        spellings[token_of(word)][word] += 100


def _winners(votes: Votes, least: int) -> dict[str, str]:
    leading = {question: counts.most_common(1)[0] for question, counts in votes.items()}
    return {question: answer for question, (answer, count) in leading.items() if count >= least}
