"""Ways around what cuDNN and its settings do unasked."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence


@contextmanager
def flags(**values: bool) -> Iterator[None]:
    """Sets these flags of torch.backends.cudnn for the block, and no others.

    torch.backends.cudnn.flags resets all the rest, which turns tf32 back on, and it raises if the
    user has set a `fp32_precision`.
    """
    with ExitStack() as stack:
        for name, value in values.items():
            stack.callback(setattr, torch.backends.cudnn, name, getattr(torch.backends.cudnn, name))
            setattr(torch.backends.cudnn, name, value)
        yield


@contextmanager
def recurrent_layers_without_autocast(model: nn.Module) -> Iterator[None]:
    """In the block, each GRU, LSTM or RNN of the model computes in the type of its weights.

    Under autocast, cuDNN runs them in float16 even if bfloat16 was asked for. bfloat16 takes no
    loss scaling, so their gradients would underflow.
    """
    autocast_off = ExitStack()

    def enter(layer: nn.Module, arguments: Any, options: dict[str, Any]) -> Any:
        weight = next(layer.parameters())
        autocast_off.enter_context(torch.autocast(weight.device.type, enabled=False))
        cast_options = {name: _cast(x, weight.dtype) for name, x in options.items()}
        return _cast(arguments, weight.dtype), cast_options

    with ExitStack() as hooks:
        hooks.enter_context(autocast_off)
        for layer in model.modules():
            if isinstance(layer, nn.RNNBase):
                hooks.enter_context(layer.register_forward_pre_hook(enter, with_kwargs=True))
                hooks.enter_context(
                    layer.register_forward_hook(lambda *_: autocast_off.close(), always_call=True)
                )
        yield


def _cast(x: Any, dtype: torch.dtype) -> Any:
    """A recurrent layer takes tensors, packed sequences, and an LSTM's pair of states."""
    if isinstance(x, PackedSequence):
        return x.to(dtype)
    if type(x) in (tuple, list):
        return type(x)(_cast(part, dtype) for part in x)
    return x.to(dtype) if isinstance(x, Tensor) and x.is_floating_point() else x
