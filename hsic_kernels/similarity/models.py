"""CKA of the layers of two models, over a data set."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from operator import length_hint
from typing import Any, get_args

import torch
from torch import Tensor, nn

from hsic_kernels.core import checks
from hsic_kernels.kernels import Kernel, Linear
from hsic_kernels.sharing.group import Group
from hsic_kernels.similarity import modules
from hsic_kernels.similarity.comparison import Comparison
from hsic_kernels.similarity.feeding import Feeder
from hsic_kernels.similarity.outputs import Masks, Tokens
from hsic_kernels.similarity.recorder import Record, Recorder
from hsic_kernels.similarity.streaming import LEAST_ROWS, StreamingCKA, gather_objects
from hsic_kernels.similarity.triangles import terms, triangles

OfBatch = Callable[[Any], Any]
# A model, what feeds it, and the recorders that watch it.
Pass = tuple[nn.Module, Feeder, Sequence[Recorder]]


def compare_models(
    model_x: nn.Module,
    model_y: nn.Module,
    batches: Iterable[Any],
    *,
    layers_x: Iterable[str] | None = None,
    layers_y: Iterable[str] | None = None,
    tokens: Tokens = "auto",
    mask: OfBatch | None = None,
    inputs_x: OfBatch | None = None,
    inputs_y: OfBatch | None = None,
    kernel: Kernel = Linear(),
    progress: bool = True,
    all_processes: bool = False,
    process_group: Group = None,
    backend: str = "auto",
) -> Comparison:
    """Unbiased minibatch CKA of each layer of one model with each layer of another.

    The models run in evaluation mode, where they are, and are left as they were found.

    Args:
        model_x: The first model.
        model_y: The second. It may be the first again, which then runs once for each batch.
        batches: A DataLoader, or any iterable of batches. A batch is a tensor, a tuple that starts
            with the input, or a dictionary. One of fewer than 4 rows is left out.
        layers_x: Names from `named_modules()`, in which * stands for any one part. By default, the
            repeated blocks and the modules outside of them.
        layers_y: The same, for the second model.
        tokens: What becomes of an output of shape (samples, tokens, features). "mean", "first" and
            "last" pool each sample's tokens, "each" makes every token a row, and "flatten" joins
            them into one row. "auto" is "mean" if there is a mask, and "flatten" otherwise.
        mask: A function of the batch that gives (samples, tokens), with zeros for padding, or None.
            By default, each model's `attention_mask` or `src_key_padding_mask` serves.
        inputs_x: A function of the batch that gives the first model's input: a tensor, a tuple of
            arguments or a dictionary of them.
        inputs_y: The same, for the second model.
        kernel: The kernel for all layers.
        progress: Shows a bar on a terminal or in a notebook.
        all_processes: Under torch.distributed, adds up the batches of all processes. All must call.
        process_group: Those processes. By default, all.
        backend: "auto", "cpp", "triton", "cuda" or "torch".

    Returns:
        A Comparison, with `.matrix`, `.layers_x`, `.layers_y` and `.plot()`.

    Example:
        >>> model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(inplace=True), nn.Linear(16, 2))
        >>> result = compare_models(model, model, torch.randn(100, 8).split(32), layers_y=["2"])
        >>> result.layers_x, result.matrix.shape
        (['0', '1', '2'], torch.Size([3, 1]))
    """
    if tokens not in get_args(Tokens):
        raise ValueError(f"tokens must be one of {get_args(Tokens)}, got {tokens!r}")
    if isinstance(batches, (Tensor, Mapping)) or not isinstance(batches, Iterable):
        raise TypeError(
            f"batches must be an iterable of batches, got {type(batches).__name__}; "
            "pass a DataLoader, x.split(64), or [batch] for a single one"
        )
    metric = StreamingCKA(kernel, backend=backend)
    checks.check_has_rows("compare_models", kernel)
    models = modules.unwrap("model_x", model_x), modules.unwrap("model_y", model_y)
    feeders = Feeder(models[0], inputs_x, "x"), Feeder(models[1], inputs_y, "y")
    first = Recorder("layers_x", models[0], layers_x, tokens, kernel, backend)
    second = Recorder("layers_y", models[1], layers_y, tokens, kernel, backend)
    passes: list[Pass] = [(models[0], feeders[0], [first]), (models[1], feeders[1], [second])]
    if models[0] is models[1] and inputs_x is inputs_y:
        second = first if first.watches_as(second) else second
        passes = [(models[0], feeders[1], [first] if second is first else [first, second])]
    with modules.evaluating(*models), _progress(batches, progress) as each:
        for batch in each:
            _add(metric, _record(passes, batch, mask, tokens))
    names = _name(models[0]), _name(models[1])
    if names[0] == names[1] and models[0] is not models[1]:
        names = f"{names[0]} (model_x)", f"{names[1]} (model_y)"
    return _finish(metric, (first, second), names, all_processes, process_group)


def _record(
    passes: Sequence[Pass], batch: Any, mask: OfBatch | None, tokens: Tokens
) -> list[list[Record]]:
    """Each recorder's records, or none if the batch is too small."""
    found, first = [], None
    for model, feeder, recorders in passes:
        call = feeder(batch)
        if call.samples < LEAST_ROWS and tokens != "each":
            return []
        masks = Masks(call, batch, mask)
        if tokens == "each" and first is not None:
            first.check_same_tokens(masks)
        first = masks
        with ExitStack() as stack:
            found += [stack.enter_context(r.recording(call.samples, masks)) for r in recorders]
            model(*call.arguments, **call.options)
        feeder.check_inputs()
    return found


def _add(metric: StreamingCKA, sides: list[list[Record]]) -> None:
    """Adds a batch, given the records of both models or of one that meets itself."""
    records = [record for side in sides for record in side]
    if other := next((r for r in records if r.rows != records[0].rows), None):
        raise ValueError(
            f"{records[0].label!r} gives {records[0].rows} rows and {other.label!r} {other.rows}; "
            "both models must see the same samples, and with tokens='each' the same tokens"
        )
    if not records or (n := records[0].rows) < LEAST_ROWS:
        return
    device = records[0].data.device
    if not any(record.is_triangle for record in records):
        return metric.update(*([record.data.to(device) for record in side] for side in sides))
    small = [record.data.to(device) for record in records if not record.is_triangle]
    rest = iter(triangles(small, metric.kernel, metric.backend).split(1) if small else ())
    found = [r.data.to(device) if r.is_triangle else next(rest) for r in records]
    stacked = torch.cat(found)
    sums = terms(stacked[: len(sides[0])], stacked[-len(sides[-1]) :], n)
    is_double = any(record.dtype == torch.float64 for record in records)
    metric.add_terms(n, sums, torch.float64 if is_double else torch.float32, device)


def _finish(
    metric: StreamingCKA,
    recorders: Sequence[Recorder],
    names: tuple[str, str],
    all_processes: bool,
    group: Group,
) -> Comparison:
    labels = [recorder.labels for recorder in recorders]
    if all_processes:
        shares = gather_objects((labels, metric.state_dict()), group)
        shares = [share for share in shares if share[1]["rows"]]
        metric.reset()
        for labels, state in shares:
            if labels != shares[0][0]:
                raise ValueError(
                    f"the processes have different layers: {shares[0][0]} and {labels}"
                )
            metric.merge(state)
    if not metric.rows:
        raise ValueError(f"batches has no batch of {LEAST_ROWS} rows or more")
    for side, recorder in zip("xy", recorders, strict=True):
        if len(recorder.skipped) > len(recorder.labels):
            message = f"most layers of model_{side} were left out: {recorder.reasons()}"
            warnings.warn(message, stacklevel=3)
    x, y = recorders
    return Comparison(
        metric.compute().cpu(), labels[0], labels[1], metric.rows, names, x.skipped, y.skipped
    )


def _name(model: nn.Module) -> str:
    """The name that transformers or timm knows it by, or else its class."""
    known = getattr(model, "name_or_path", None)
    if isinstance(settings := getattr(model, "pretrained_cfg", None), Mapping):
        known = settings.get("architecture")
    return known if known and isinstance(known, str) else type(model).__name__


@contextmanager
def _progress(batches: Iterable[Any], shown: bool) -> Iterator[Iterable[Any]]:
    if not shown:
        yield batches
        return
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    hidden = not (console.is_terminal or console.is_jupyter)
    with Progress(console=console, transient=True, redirect_stdout=False, disable=hidden) as bar:
        yield bar.track(batches, length_hint(batches) or None, description="Comparing")
