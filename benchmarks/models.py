"""Prints the MiB that comparing two pretrained models takes beyond their weights. For Linux.

It is a script because the peak must be read in a process that has done nothing else.
"""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import click
import torch
from torch import Tensor, nn

from benchmarks.peak_memory import resident_mebibytes
from hsic_kernels import compare_models
from hsic_kernels.similarity.modules import default_layers

CASES = {
    "resnets": ("resnet18.a1_in1k", "resnet50.a1_in1k"),
    "vit": ("resnet18.a1_in1k", "facebook/dinov2-small"),
    "text": ("distilbert/distilbert-base-uncased", "sentence-transformers/all-MiniLM-L6-v2"),
}


class Case(NamedTuple):
    models: list[nn.Module]
    layers: list[list[str]]
    batch: Tensor  # No text in it is padded, because pytorch-cka takes no mask.


def photographs(rows: int) -> Tensor:
    from sklearn.datasets import load_sample_images

    images = [torch.tensor(x).permute(2, 0, 1) / 64 - 2 for x in load_sample_images().images]
    corners = torch.randint(200, (rows, 2), generator=torch.Generator().manual_seed(0)).tolist()
    crops = [images[i % 2][:, a : a + 224, 2 * b : 2 * b + 224] for i, (a, b) in enumerate(corners)]
    return torch.stack(crops)


def load(name: str, rows: int) -> Case:
    import timm
    from transformers import AutoModel, AutoTokenizer

    models = [
        (AutoModel.from_pretrained(m) if "/" in m else timm.create_model(m, pretrained=True)).eval()
        for m in CASES[name]
    ]
    batch = photographs(rows)
    if name == "text":
        pages = sorted(Path(__file__).parents[1].glob("docs/*.md"))
        tokenise = AutoTokenizer.from_pretrained(CASES[name][0])
        ids = tokenise(" ".join(page.read_text() for page in pages), verbose=False).input_ids
        batch = torch.tensor(ids[: 128 * rows]).view(rows, 128)
    return Case(models, [list(default_layers(model)) for model in models], batch)


def contenders(case: Case, repeats: int = 1) -> dict[str, Callable[[], Tensor]]:
    from cka import compute_cka

    (x, y), (first, second), batches = case.models, case.layers, [case.batch] * repeats

    def ours() -> Tensor:
        chosen = {"layers_x": first, "layers_y": second, "progress": False}
        return compare_models(x, y, batches, **chosen).matrix

    def theirs() -> Tensor:
        chosen = {"layers": first, "model2_layers": second, "progress": False}
        return compute_cka(x, y, [batches], **chosen, device="cpu")[0]

    @torch.no_grad()
    def forward() -> Tensor:
        x(case.batch)
        return y(case.batch)

    return {"compare_models": ours, "pytorch-cka": theirs, "forward": forward}


@click.command(help=__doc__)
@click.argument("case", type=click.Choice(list(CASES)))
@click.argument("contender", type=click.Choice(["compare_models", "pytorch-cka", "forward"]))
@click.option("--rows", default=32, show_default=True)
def main(case: str, contender: str, rows: int) -> None:
    loaded = load(case, rows)
    function = contenders(loaded)[contender]
    contenders(loaded._replace(batch=loaded.batch[:1]))["forward"]()  # It pages the weights in.
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts afresh.
    before = resident_mebibytes("VmRSS")
    function()
    print(f"{resident_mebibytes('VmHWM') - before:.0f}")


if __name__ == "__main__":
    main()
