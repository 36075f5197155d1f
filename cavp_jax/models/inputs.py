"""From words and raw regions to the vectors x, rᵢ and g that the equations start with."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from cavp_jax.models import fast
from cavp_jax.models.layers import Linear, masked_mean
from cavp_jax.models.protocol import DEVICE_AXIS, Regions
from cavp_jax.models.seeds import Seed, dropout

# The statistics that a new run fills in with the data's mean and deviation.
CENTER = "center"
SPREAD = "spread"
WHOLE_IMAGE = "whole_image"  # The module of this name has those of the first region alone.


class WordEmbedding(nn.Module):
    """x = Drop(ReLU(Emb(y)))."""

    vocab_size: int
    width: int
    dropout: float

    @nn.compact
    def __call__(self, words: Int[Array, "*rows"], seed: Seed | None) -> Float[Array, "*rows e"]:
        table = self.param("embedding", nn.initializers.normal(1.0), (self.vocab_size, self.width))
        return dropout(nn.relu(fast.look_up(table, words)), self.dropout, seed, "word")


class MaskedBatchNorm(nn.Module):
    """PyTorch's BatchNorm1d over the unpadded regions of all devices.

    Flax's averages the devices' means, which is wrong when they hold unequal numbers of regions.
    """

    @nn.compact
    def __call__(
        self, x: Float[Array, "images regions d"], mask: Bool[Array, "images regions"], train: bool
    ) -> Float[Array, "images regions d"]:
        shape = x.shape[-1:]
        running_mean = self.variable("statistics", "mean", jnp.zeros, shape)
        running_variance = self.variable("statistics", "variance", jnp.ones, shape)
        mean = running_mean.value
        variance = running_variance.value
        if train:

            def total(values: Array) -> Array:
                return jax.lax.psum(jnp.where(mask[..., None], values, 0).sum((0, 1)), DEVICE_AXIS)

            count = jnp.maximum(total(jnp.ones((1, 1, 1))), 1)
            mean = total(x) / count
            variance = total((x - mean[None, None]) ** 2) / count
            if self.is_mutable_collection("statistics"):
                unbiased = variance * count / jnp.maximum(count - 1, 1)
                running_mean.value = 0.9 * running_mean.value + 0.1 * mean
                running_variance.value = 0.9 * running_variance.value + 0.1 * unbiased
        scale = self.param("scale", nn.initializers.ones, shape) * jax.lax.rsqrt(variance + 1e-5)
        bias = self.param("bias", nn.initializers.zeros, shape)
        return (x - mean[None, None]) * scale[None, None] + bias[None, None]


def standardized(module: nn.Module, regions: Regions) -> Float[Array, "images regions feature"]:
    """Shifts and scales the features by two statistics of `module`. Padding becomes 0."""
    shape = regions.features.shape[-1:]
    center = module.variable("statistics", CENTER, jnp.zeros, shape).value
    spread = module.variable("statistics", SPREAD, jnp.ones, shape).value
    features = (regions.features.astype(jnp.float32) - center[None, None]) / spread[None, None]
    return jnp.where(regions.mask[..., None], features, 0)


class Standardize(nn.Module):
    """The regions' features in float32, with zeros for padding.

    With `config.data.standardize`, they have mean 0 and deviation 1 on the training split.
    """

    @nn.compact
    def __call__(self, regions: Regions) -> Float[Array, "images regions feature"]:
        return standardized(self, regions)


class Image(NamedTuple):
    regions: Float[Array, "images regions width"]  # rᵢ
    mask: Bool[Array, "images regions"]
    pooled: Float[Array, "images width"]  # g, the papers' r̄

    def to_compute_dtype(self) -> "Image":
        """Returns the image as a model's memory should keep it, for reading at every word."""
        return self._replace(regions=fast.to_compute_dtype(self.regions))


class ImageEncoder(nn.Module):
    """rᵢ = Drop(ReLU(W_r rawᵢ)) and g = Drop(ReLU(W_g mean(raw))).

    Raw features are first treated as by `Standardize`. Boxes and BatchNorm apply to rᵢ alone.
    Without `project_mean` there is no W_g, and g is the mean of the rᵢ. `CAVPBase` describes the
    last two fields.
    """

    width: int
    dropout: float
    boxes: bool = False
    batch_norm: bool = False
    project_mean: bool = True
    whole_image: bool = False
    input_dropout: float = 0.0

    @nn.compact
    def __call__(self, regions: Regions, seed: Seed | None) -> Image:
        mask = regions.mask
        raw = standardized(self, regions)
        summary = masked_mean(raw, mask)
        if self.whole_image:
            whole = Standardize(name=WHOLE_IMAGE)(jax.tree.map(lambda x: x[:, :1], regions))
            summary = jnp.concatenate([summary, whole[:, 0]], axis=-1)
        x = dropout(raw, self.input_dropout, seed, "raw regions")
        if self.boxes:
            area = (regions.boxes[..., 2:] - regions.boxes[..., :2]).prod(-1, keepdims=True)
            x = jnp.concatenate([x, regions.boxes, area], axis=-1)
        if self.batch_norm:
            x = MaskedBatchNorm(name="norm")(x, mask, train=seed is not None)
        r = Linear(self.width, name="region")(x, live=mask)
        r = dropout(nn.relu(r), self.dropout, seed, "region")
        if not self.project_mean:
            return Image(r, mask, masked_mean(r, mask))
        summary = dropout(summary, self.input_dropout, seed, "raw summary")
        g = nn.relu(Linear(self.width, name="pooled")(summary))
        return Image(r, mask, dropout(g, self.dropout, seed, "pooled"))
