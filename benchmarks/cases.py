"""What is measured."""

from itertools import product
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from condi.reporting import timing
from hsic_kernels import IMQ, Gaussian, Kernel, Linear, conditional_hsic


class Case(NamedTuple):
    """Forward plus backward of conditional_hsic, unless `task` says otherwise."""

    classes: int
    n: int
    d: int
    kernel: str = "gaussian"  # Or imq, linear, median, or narrow.
    dtype: str = "float32"
    task: str = "gradient"  # Or forward, or both: `hsic` with the gradients of both inputs.
    features: str = "random"  # Or collapsed, clustered, or the path of a file.

    def __str__(self) -> str:
        changes = [Path(v).stem for k, v in self._asdict().items() if v != self._usual(k)]
        return " ".join([str(self[:3]), *changes])

    def _usual(self, field: str) -> object:
        return self._field_defaults.get(field, getattr(self, field))

    @property
    def operations(self) -> int:
        """n²d for each symmetric matrix, and 2 n²d for each gradient."""
        gradients = {"forward": 0, "gradient": 1, "both": 2}[self.task]
        return (self.classes + 1 + 2 * gradients) * self.n**2 * self.d

    @property
    def fragile(self) -> bool:
        """Whether float32 may cost a baseline its digits, or give it another median pair."""
        cancels = self.n > 4000 or self.d < 8 or self.features != "random"
        return cancels or self.kernel in ("median", "narrow")

    def inputs(self, device: torch.device) -> tuple[Tensor, Tensor, Kernel]:
        q, bank, sigma = timing.random_features(*self[:3])
        if self.features == "collapsed":  # As Conditional-i leaves them, but for a few strays.
            q = q[0] + q * torch.where(torch.arange(self.n) % 20 == 1, 1, 1e-3)[:, None]
        elif self.features == "clustered":
            q, bank = (x[..., torch.arange(self.n) % 10, :] + 0.05 * x for x in (q, bank))
        elif self.features != "random":
            q, bank, sigma = load_features(Path(self.features))
        kernel = {
            "gaussian": Gaussian(sigma),
            "imq": IMQ(sigma),
            "linear": Linear(),
            "median": Gaussian(),
            # As narrow as leaves a gradient. With few columns, many entries are then denormal.
            "narrow": Gaussian(sigma * (0.05 if self.d <= 8 else 0.2)),
        }[self.kernel]
        dtype = getattr(torch, self.dtype)
        return q.to(device, dtype), bank.to(device, dtype), kernel


def load_features(path: Path) -> tuple[Tensor, Tensor, float]:
    """Raises a ValueError unless the file has a q, a bank and a sigma that go together."""
    try:
        stored = torch.load(path, map_location="cpu", weights_only=True)
        if not isinstance(stored, dict):
            raise TypeError(f"it holds a {type(stored).__name__}")
        q, bank, sigma = stored["q"].detach(), stored["bank"].detach(), float(stored["sigma"])
        if q.dim() != 2 or not conditional_hsic(q, bank, Gaussian(sigma)) > 0:
            raise ValueError("q must be (n, d), and the loss positive")
    except Exception as error:
        why = f"{type(error).__name__}: {error}".splitlines()[0]
        raise ValueError(f"{path} is no saved dictionary of q, bank and sigma ({why})") from None
    return q, bank, sigma


TARGETS = [
    Case(1, 256, 128),
    Case(1, 512, 512),
    Case(20, 64, 128),
    Case(100, 256, 128),
    Case(16, 512, 512),
    Case(1, 3072, 128),
]
AT_PEAK, LARGE = TARGETS[4], TARGETS[3:]

_VARIED = [
    {"task": "forward"},
    {"task": "both"},
    *({"kernel": kernel} for kernel in ("imq", "linear", "median", "narrow")),
    {"dtype": "float64"},
]
_BASE = Case(1, 1024, 128)
_TRAINING = Case(20, 256, 128)

GROUPS = {
    "Target shapes": TARGETS,
    "Kernels, types and passes": [
        _BASE,
        *(_BASE._replace(**change) for change in _VARIED),
        _BASE._replace(dtype="bfloat16"),
    ],
    "Features": [_TRAINING._replace(features=x) for x in ("random", "collapsed", "clustered")],
    "Growth in n": [_BASE._replace(n=n) for n in (32, 256, 1024, 3072)],
    "Growth in d": [_BASE._replace(d=d) for d in (1, 16, 128, 2048)],
    "Growth in classes": [_TRAINING._replace(classes=classes) for classes in (1, 4, 20, 100)],
}
MEMORY = [_BASE._replace(n=n) for n in (1024, 3072, 8192)] + [_TRAINING._replace(classes=100)]

WIDE_GRID = "Wide grid"
_SHAPES = [*product((32, 100, 1000), (1, 3, 30, 200, 8192)), (257, 65), (4099, 7), (4099, 1000)]
_CORNERS = (32, 1), (33, 8192), (130, 70), (1000, 3), (1000, 500), (5000, 30)
WIDE = [
    *(Case(1, *shape) for shape in [*_SHAPES, (16384, 1), (16384, 128)]),
    *(Case(*shape) for shape in [(10, 32, 1), (1000, 32, 16), (10, 33, 2000), (7, 700, 3)]),
    *(Case(1, *shape, **change) for change in _VARIED for shape in _CORNERS),
    *(Case(10, 200, 50, **change) for change in _VARIED if change != {"task": "both"}),
    Case(1, 16384, 128, "linear"),
    # Where the two routes for the linear kernel cost the same, and both are at their worst.
    *(Case(*shape, "linear", task="forward") for shape in [(1, 1000, 450), (10, 200, 40)]),
    Case(1, 1000, 100, "median", task="both", features="clustered"),
]


def groups(wide: bool, features: Path | None) -> dict[str, list[Case]]:
    chosen = GROUPS | ({WIDE_GRID: WIDE} if wide else {})
    if features:
        shape = load_features(features)[1].shape
        pair = Case(*shape), Case(*shape, features=str(features))
        chosen["Features"] = list(dict.fromkeys([*chosen["Features"], *pair]))
    return chosen
