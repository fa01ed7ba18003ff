"""The result of `compare_models`, and its heat map."""

from dataclasses import dataclass, field
from os import PathLike
from typing import TYPE_CHECKING

from torch import Tensor

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_INCHES_A_LAYER, _MOST_LABELS = 0.17, 64


@dataclass(frozen=True, eq=False)
class Comparison:
    """CKA of each layer of one model with each layer of another.

    Attributes:
        matrix: (len(layers_x), len(layers_y)), on the CPU.
        layers_x: The names of its rows. A module's second call in one pass is "name#2".
        layers_y: The names of its columns.
        rows: How many samples, or tokens, were compared.
        models: What the heat map calls the two models.
        skipped_x: The first model's default layers that were left out, each with the reason.
        skipped_y: The same for the second.
    """

    matrix: Tensor
    layers_x: list[str]
    layers_y: list[str]
    rows: int
    models: tuple[str, str] = ("model_x", "model_y")
    skipped_x: dict[str, str] = field(default_factory=dict)
    skipped_y: dict[str, str] = field(default_factory=dict)

    def plot(self, path: str | PathLike[str] | None = None, *, ax: "Axes | None" = None) -> "Axes":
        """Draws the heat map, with the first model's layers from the bottom up.

        Args:
            path: A file to save it to, in the format of its suffix. That needs no display.
            ax: Where to draw it. With neither, it goes to a new figure of pyplot's.
        """
        from matplotlib.figure import Figure

        height, width = (min(size, _MOST_LABELS) * _INCHES_A_LAYER for size in self.matrix.shape)
        if ax is None:
            down, across = (0.06 * max(map(len, names)) for names in (self.layers_y, self.layers_x))
            size = max(width, 2.5) + across + 1.5, max(height, 2.5) + down + 0.6
            if path is None:
                from matplotlib import pyplot
            make = pyplot.figure if path is None else Figure
            ax = make(figsize=size, layout="constrained").subplots()
        image = ax.imshow(
            self.matrix.numpy(), "magma", aspect="auto", origin="lower", vmin=0, vmax=1
        )
        ax.figure.colorbar(image, ax=ax, label="CKA")
        for axis, names, model, angle in (
            (ax.yaxis, self.layers_x, self.models[0], 0),
            (ax.xaxis, self.layers_y, self.models[1], 90),
        ):
            step = -(-len(names) // _MOST_LABELS)
            axis.set_ticks(range(0, len(names), step), names[::step], rotation=angle, fontsize=8)
            axis.set_label_text(model)
        if path is not None:
            figure = ax.figure.figure  # The whole one, if `ax` lies in a subfigure.
            figure.savefig(path)
        return ax
