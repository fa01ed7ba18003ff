"""Which of a model's modules are compared, and running it without changing it."""

import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from difflib import get_close_matches

import torch
from torch import nn

_CONTAINERS = nn.Sequential, nn.ModuleList, nn.ModuleDict


def unwrap(argument: str, model: nn.Module) -> nn.Module:
    """The model inside DataParallel, DistributedDataParallel and torch.compile."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"{argument} must be a torch.nn.Module, got {type(model).__name__}")
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError(f"{argument} is scripted, and so takes no hooks; pass the eager model")
    parallel = isinstance(model, (nn.DataParallel, nn.parallel.DistributedDataParallel))
    if parallel or type(model).__name__ == "OptimizedModule":
        return unwrap(argument, next(model.children()))
    return model


def default_layers(model: nn.Module) -> dict[str, nn.Module]:
    """The repeated blocks, at any depth, and the modules that lie outside of all blocks."""
    return dict(_walk(model, "", False)) or {type(model).__name__: model}


def named_layers(argument: str, model: nn.Module, names: Iterable[str]) -> dict[str, nn.Module]:
    """In the given order. A * stands for any part of a name between two dots."""
    known = dict(model.named_modules(remove_duplicate=False))
    found: dict[str, nn.Module] = {}
    for name in [names] if isinstance(names, str) else names:
        if not isinstance(name, str):
            raise TypeError(f"{argument} must hold names from named_modules(), got {name!r}")
        pattern = re.compile(re.escape(name).replace(r"\*", "[^.]+"))
        if not (matches := {key: known[key] for key in known if pattern.fullmatch(key)}):
            near = get_close_matches(name, known) or list(default_layers(model))[:3]
            raise ValueError(
                f"{argument}: the model has no module {name!r}; it has {near} and more"
            )
        found |= matches
    if not found:
        raise ValueError(f"{argument} must name at least one layer")
    return found


@contextmanager
def evaluating(*models: nn.Module) -> Iterator[None]:
    """Evaluation mode with no gradients. Each module then gets back the mode that it had."""
    modes = {module: module.training for model in models for module in model.modules()}
    with ExitStack() as stack:
        # Not inference mode: a tensor that a model cached in it could not be trained with later.
        stack.enter_context(torch.no_grad())
        if "torch._dynamo" in sys.modules:  # Code that is already compiled would skip new hooks.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        try:
            for module in modes:  # Not by eval(), in which some modules rewrite their weights.
                module.training = False
            yield
        finally:
            for module, mode in modes.items():
                module.training = mode


def _is_stack(module: nn.Module) -> bool:
    """Whether it is a container with several blocks of one class."""
    kinds = Counter(
        type(child) for child in module.children() if any(True for _ in child.children())
    )
    return isinstance(module, _CONTAINERS) and max(kinds.values(), default=0) > 1


def _walk(module: nn.Module, prefix: str, in_block: bool) -> Iterator[tuple[str, nn.Module]]:
    are_blocks = _is_stack(module)
    for name, child in module.named_children():
        name = prefix + name
        if are_blocks:
            yield from _walk(child, f"{name}.", True)
            yield name, child
        elif isinstance(child, _CONTAINERS) or any(map(_is_stack, child.modules())):
            yield from _walk(child, f"{name}.", in_block)
        elif not in_block:
            yield name, child
