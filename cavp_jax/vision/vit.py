"""DINOv2, SigLIP 1 or 2, and SmolVLM's vision tower, which is a SigLIP with another head."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from cavp_jax.vision import layers
from cavp_jax.vision.layers import Maps, Tokens, Weights, layer_norm, linear

_DINOV2_PIXELS = 224
_HEAD_WIDTH = 64


def _bicubic(old: int, new: int) -> Float[np.ndarray, "new old"]:
    """Returns PyTorch's bicubic resizing as a matrix. It has a = −0.75, where JAX has −0.5."""
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    taps = np.floor(centres)[:, None] + np.arange(-1, 3)
    d = np.abs(taps - centres[:, None])
    weights = np.where(d <= 1, (1.25 * d - 2.25) * d**2 + 1, -0.75 * (((d - 5) * d + 8) * d - 4))
    return np.einsum("nt,nto->no", weights, np.eye(old)[np.clip(taps, 0, old - 1).astype(int)])


def _patches(w: Weights, pixels: Maps) -> Tokens:
    maps = layers.convolve(w, pixels, stride=len(w["weight"]))
    return maps.reshape(len(maps), -1, maps.shape[-1])


def load_dinov2(w: Weights) -> Weights:
    """Arranges the weights, and resizes the position embeddings, learned at 518 pixels."""
    embeddings = w["embeddings"]
    patches = embeddings["patch_embeddings"]["projection"]
    first, table = np.split(embeddings["position_embeddings"][0], [1])
    old = math.isqrt(len(table))
    resize = _bicubic(old, _DINOV2_PIXELS // len(patches["weight"]))
    table = np.einsum("ia,jb,abd->ijd", resize, resize, table.reshape(old, old, -1), optimize=True)
    return {
        "patches": patches,
        "positions": np.float32(table).reshape(1, -1, table.shape[-1]),
        "class": embeddings["cls_token"] + first,
        "layers": layers.stacked(w["encoder"]["layer"]),
        "norm": w["layernorm"],
    }


def dinov2(w: Weights, pixels: Maps) -> Tokens:
    """Returns the final states of the class token and the patches."""

    def layer(w: Weights, x: Tokens) -> Tokens:
        y = layer_norm(w["norm1"], x)
        q, k, v = (linear(w["attention"]["attention"][n], y) for n in ("query", "key", "value"))
        y = layers.attend(q, k, v, x.shape[-1] // _HEAD_WIDTH, w["mlp"]["fc1"]["weight"].dtype)
        x += linear(w["attention"]["output"]["dense"], y) * w["layer_scale1"]["lambda1"][None, None]
        gelu = functools.partial(jax.nn.gelu, approximate=False)
        y = layers.mlp(w["mlp"], layer_norm(w["norm2"], x), gelu)
        return x + y * w["layer_scale2"]["lambda1"][None, None]

    x = _patches(w["patches"], pixels) + w["positions"]
    x = jnp.concatenate([jnp.repeat(w["class"], len(x), axis=0), x], axis=1)
    return layer_norm(w["norm"], layers.repeat(layer, w["layers"], x))


def load_siglip(w: Weights) -> Weights:
    """Arranges the weights, and splits the pooling head's packed projections."""
    w = w["vision_model"]
    packed = w["head"]["attention"]
    kernels, biases = (np.split(packed.pop(f"in_proj_{n}"), 3, axis=-1) for n in ("weight", "bias"))
    for name, kernel, bias in zip("qkv", kernels, biases, strict=True):
        packed[f"{name}_proj"] = {"weight": kernel, "bias": bias}
    return w | {"encoder": layers.stacked(w["encoder"]["layers"])}


def _siglip_layer(w: Weights, x: Tokens) -> Tokens:
    y = layer_norm(w["layer_norm1"], x)
    x += layers.attention(w["self_attn"], (y, y, y), x.shape[-1] // _HEAD_WIDTH)
    return x + layers.mlp(w["mlp"], layer_norm(w["layer_norm2"], x), jax.nn.gelu)


def siglip_text(w: Weights, words: Tokens) -> Float[Array, "texts width"]:
    """Returns the texts' embeddings from their tokens'. It reads out the last position."""
    x = words + w["embeddings"]["position_embedding"]["weight"][None]
    x = layers.repeat(_siglip_layer, w["encoder"], x)
    return linear(w["head"], layer_norm(w["final_layer_norm"], x[:, -1:]))[:, 0]


def _siglip_patches(w: Weights, pixels: Maps) -> Tokens:
    x = _patches(w["embeddings"]["patch_embedding"], pixels)
    x += w["embeddings"]["position_embedding"]["weight"][None]
    return layer_norm(w["post_layernorm"], layers.repeat(_siglip_layer, w["encoder"], x))


def siglip(w: Weights, pixels: Maps) -> Tokens:
    """Returns the attention-pooled vector, in place of a class token, and the patches."""
    head = w["head"]
    x = _siglip_patches(w, pixels)
    heads = x.shape[-1] // _HEAD_WIDTH
    y = layers.attention(head["attention"], (jnp.repeat(head["probe"], len(x), 0), x, x), heads)
    y += layers.mlp(head["mlp"], layer_norm(head["layernorm"], y), jax.nn.gelu)
    return jnp.concatenate([y, x], axis=1)


def load_smolvlm(w: Weights) -> Weights:
    """Arranges the weights of the vision tower and of its connector to the language model."""
    tower = w["model"]["vision_model"]
    connector = w["model"]["connector"]["modality_projection"]["proj"]
    connector["bias"] = np.zeros(connector["weight"].shape[1])
    return tower | {"encoder": layers.stacked(tower["encoder"]["layers"]), "connector": connector}


def smolvlm(
    w: Weights, pixels: Maps, grid: int
) -> tuple[Float[Array, "images regions width"], Float[Array, "images regions 4"]]:
    """Returns each cell's token for the language model, from all of its patches, with boxes."""
    x = _siglip_patches(w, pixels)
    side = math.isqrt(x.shape[1]) // grid
    cells = x.reshape(len(x), grid, side, grid, side, -1).swapaxes(2, 3)
    values = linear(w["connector"], cells.reshape(len(x), grid**2, -1))
    return values, jnp.tile(_cell_boxes(grid), (len(x), 1, 1))


def _cell_boxes(grid: int) -> Float[np.ndarray, "cells 4"]:
    top, left = np.divmod(np.arange(grid**2), grid)
    return np.stack([left, top, left + 1, top + 1], axis=1, dtype=np.float32) / grid


def pool(
    tokens: Tokens, grid: int
) -> tuple[Float[Array, "images regions width"], Float[Array, "images regions 4"]]:
    """Returns the first token and the patches averaged over `grid` × `grid` cells, with boxes."""
    side = math.isqrt(tokens.shape[1] - 1)
    edges = np.linspace(0, side, grid + 1)[:, None]
    starts = np.arange(side)
    overlap = np.minimum(edges[1:], starts + 1) - np.maximum(edges[:-1], starts)
    weights = np.float32(overlap.clip(0) * grid / side)
    cells = jnp.einsum("rp,bpd->brd", np.kron(weights, weights), tokens[:, 1:])
    boxes = np.vstack([[0, 0, 1, 1], _cell_boxes(grid)])
    values = jnp.concatenate([tokens[:, :1], cells], 1)
    return values, jnp.tile(np.float32(boxes), (len(tokens), 1, 1))
