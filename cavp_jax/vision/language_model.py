"""What a pretrained captioner takes from the Hub: its subwords and its frozen weights."""

import functools
import pathlib
from collections.abc import Iterable

import jax
import numpy as np
from jaxtyping import Int, PyTree

from cavp_jax.data.subwords import Subwords
from cavp_jax.errors import as_user_error
from cavp_jax.models.protocol import FROZEN, Model
from cavp_jax.models.smolvlm import SmolVLM
from cavp_jax.vision import extractor, layers
from cavp_jax.vision.feature_spec import FeatureSpec

_AROUND_IMAGE = "<fake_token_around_image>"
_USUAL_PROMPT = 20  # Tokens, with the chat template's.


@functools.cache
def subwords(name: str) -> Subwords:
    """Returns the vocabulary of the model whose `pretrained` is this name."""
    path = extractor.hub_file(FeatureSpec.of(name), "tokenizer.json")
    with as_user_error(path, extractor.DOWNLOAD_AGAIN):
        return Subwords.read(pathlib.Path(path).read_text(encoding="utf-8"))


def prompt_tokens(vocabulary: Subwords, prompt: str) -> Int[np.ndarray, " tokens"]:
    """Returns the model's chat template around a prompt, without the image's own tokens."""
    user, question, assistant = vocabulary.split(["User:", prompt, "\nAssistant:"])
    start, around, whole = vocabulary.special("<|im_start|>", _AROUND_IMAGE, "<global-img>")
    return np.array([start, *user, around, whole, around, *question, 0, *assistant], np.int32)


def frozen_variables(models: Iterable[Model], precision: str) -> dict[str, PyTree]:
    """Returns the collection `frozen` that these captioners read, on the host, or nothing."""
    frozen: dict[str, PyTree] = {}
    for model in _pretrained(models):
        name = model.pretrained
        if name not in frozen:
            frozen[name] = {"weights": _weights(name, precision), "prompts": {}}
        frozen[name]["prompts"][model.prompt] = prompt_tokens(subwords(name), model.prompt)
    return {FROZEN: frozen} if frozen else {}


def generated_frozen_variables(model: Model, precision: str) -> dict[str, PyTree]:
    """Returns random values in place of `frozen_variables`, so that nothing is downloaded."""
    if not (found := _pretrained([model])):
        return {}
    (part,) = found
    values = np.random.RandomState(0).normal(0, 0.02, 100_003).astype(precision)
    weights = jax.tree.map(
        lambda shape: np.resize(values, shape),
        part.frozen_shapes(),
        is_leaf=lambda x: isinstance(x, tuple),
    )
    prompts = {part.prompt: np.ones(_USUAL_PROMPT, np.int32)}
    return {FROZEN: {part.pretrained: {"weights": weights, "prompts": prompts}}}


def _pretrained(models: Iterable[Model]) -> list[SmolVLM]:
    inside_caag = (getattr(model, "primary", model) for model in models)
    return [model for model in inside_caag if isinstance(model, SmolVLM)]


def _weights(name: str, precision: str) -> PyTree:
    """Reads the language model, as `SmolVLM.frozen_shapes` lays it out."""
    published = extractor.read_weights(FeatureSpec.of(name), text=True)
    text = published["model"]["text_model"]
    stack = layers.stacked(text["layers"])
    kernels = {
        key.removesuffix("_proj"): layer["weight"].astype(precision)
        for key, layer in (stack["self_attn"] | stack["mlp"]).items()
    }
    norms = {
        "attention_norm": np.float32(stack["input_layernorm"]["weight"]),
        "mlp_norm": np.float32(stack["post_attention_layernorm"]["weight"]),
    }
    order = subwords(name).order
    return {
        "embedding": text["embed_tokens"]["weight"].T[order],  # It is published in bfloat16.
        "layers": kernels | norms,
        "norm": np.float32(text["norm"]["weight"]),
        "head": np.ascontiguousarray(published["lm_head"]["weight"].T[order].T, precision),
    }
