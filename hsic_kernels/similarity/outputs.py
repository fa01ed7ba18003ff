"""From a module's output to rows: one for each sample, or for each token that is not padding."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor, nn

from hsic_kernels.similarity.feeding import Call
from hsic_kernels.similarity.pairwise import as_layer

Tokens = Literal["auto", "mean", "first", "last", "each", "flatten"]
_SEQUENCE_MODULES = (
    *(nn.RNNBase, nn.MultiheadAttention),
    *(nn.TransformerEncoderLayer, nn.TransformerDecoderLayer),
)


class Unusable(ValueError):
    """An output cannot be turned into rows. The message follows the layer's name."""


class Mask:
    """Which tokens are real, as (samples, length). All layers of a batch share what follows."""

    def __init__(self, real: Any, samples: int) -> None:
        self.real = torch.as_tensor(real) != 0
        if self.real.dim() != 2 or len(self.real) != samples:
            raise ValueError(
                f"a mask must have shape ({samples}, tokens), got {tuple(self.real.shape)}"
            )

    @cached_property
    def places(self) -> Tensor:
        """Of the real tokens, among those of all samples."""
        return self.real.flatten().nonzero()[:, 0]

    @cached_property
    def bounds(self) -> tuple[Tensor, Tensor]:
        """Where each sample's tokens start and stop in `places`."""
        counts = self.real.sum(1)
        if not counts.all():
            raise ValueError(f"sample {int(counts.argmin())} of a batch has nothing but padding")
        return (stops := counts.cumsum(0)) - counts, stops


class Masks:
    """A batch's masks for one model: the user's, or those among the model's own arguments."""

    def __init__(self, call: Call, batch: Any, choose: Callable[[Any], Any] | None) -> None:
        options = call.options
        real = options.get("attention_mask")
        if choose is not None:
            real = choose(batch)
        elif real is None and (padding := options.get("src_key_padding_mask")) is not None:
            real = padding == 0
        elif real is None and isinstance(batch, Mapping):  # The model may not take it.
            real = batch.get("attention_mask")
        self._main = self._decoder = None if real is None else Mask(real, call.samples)
        if choose is None and "decoder_input_ids" in options:
            real = options.get("decoder_attention_mask")
            self._decoder = None if real is None else Mask(real, call.samples)

    def of(self, layer: str) -> Mask | None:
        return self._main if "encoder" in layer.split(".") else self._decoder

    def check_same_tokens(self, other: "Masks") -> None:
        """Equal totals could hide that the rows of two tokenisers do not line up."""
        if self._main and other._main:
            first, second = (mask.real.sum(1).tolist() for mask in (self._main, other._main))
            if first != second:
                raise ValueError(
                    "tokens='each' needs both models to see the same tokens, but their masks "
                    "differ; for different tokenisers, pass tokens='mean'"
                )


def first_tensor(output: Any) -> Tensor | None:
    """The output itself, or the first tensor of a tuple, list or dictionary that is no scalar."""
    if isinstance(output, Tensor):
        return output if output.dim() > 0 else None
    if isinstance(output, nn.utils.rnn.PackedSequence):
        return None
    items = output.values() if isinstance(output, Mapping) else output
    if not isinstance(output, (Mapping, tuple, list)):
        return None
    return next((x for x in map(first_tensor, items) if x is not None), None)


def by_sample(module: nn.Module, x: Tensor | None, samples: int, mask: Mask | None) -> Tensor:
    """A dense tensor whose first dimension counts the samples."""
    if x is None:
        raise Unusable("returns no tensor")
    if x.is_nested:  # nn.TransformerEncoder drops the padding on its way in.
        size = mask and (samples, mask.real.shape[1], x.size(-1))
        x = torch.nested.to_padded_tensor(x, 0.0, size)
    elif x.dim() == 3 and isinstance(module, _SEQUENCE_MODULES):
        x = x if getattr(module, "self_attn", module).batch_first else x.transpose(0, 1)
    if len(x) != samples or x.numel() == 0:
        raise Unusable(f"returns shape {tuple(x.shape)} for a batch of {samples} samples")
    return x.dequantize() if x.is_quantized else x


def as_rows(name: str, x: Tensor, tokens: Tokens, mask: Mask | None) -> Tensor:
    """(rows,) or (rows, columns). It may share the memory of x."""
    if x.dim() != 3:
        if tokens == "each":
            raise Unusable(f"returns shape {tuple(x.shape)}, not (samples, tokens, features)")
    elif mask is None:
        x = _of_sequences(x, tokens)
    elif mask.real.shape[1] == x.shape[1]:
        x = _of_padded_sequences(x, tokens, mask)
    else:
        raise Unusable(
            f"returns shape {tuple(x.shape)}, but the mask is for {mask.real.shape[1]} tokens; "
            "pass a `mask` function that fits, or one that returns None"
        )
    return as_layer(name, x)


def _of_sequences(x: Tensor, tokens: Tokens) -> Tensor:
    if tokens == "mean":
        return (x if x.is_floating_point() else x.double()).mean(1)
    if tokens in ("first", "last"):
        return x[:, 0 if tokens == "first" else -1]
    return x.flatten(0, 1) if tokens == "each" else x


def _of_padded_sequences(x: Tensor, tokens: Tokens, mask: Mask) -> Tensor:
    """Padding is never read, so it may hold anything."""
    if tokens == "flatten":
        return x.masked_fill(~mask.real.to(x.device)[..., None], 0)
    rows, places = x.flatten(0, 1), mask.places.to(x.device)
    if tokens == "each":
        return rows.index_select(0, places)
    starts, stops = (bound.to(x.device) for bound in mask.bounds)
    if tokens in ("first", "last"):
        return rows.index_select(0, places[starts if tokens == "first" else stops - 1])
    # A sum of 16-bit numbers could overflow, or be rounded at each step.
    rows = rows if rows.dtype == torch.float64 else rows.float()
    return nn.functional.embedding_bag(places, rows, starts, mode="mean")
