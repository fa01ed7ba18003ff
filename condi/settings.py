"""The settings of a run, their defaults for each kind of data, and the paper's presets."""

from collections.abc import Collection
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, get_args

from condi.errors import InputError
from condi.models import is_built_in


class Method(NamedTuple):
    """The score that the paper uses with a training method, and the default weight of its loss."""

    paper_score: str
    # Like the default scores, this was chosen on validation data: see docs/results.md. HSIC of n
    # rows shrinks as 1/n, so for the HSIC methods the weight is this times n.
    weight: float


METHODS = {
    "conditional-i": Method("norm", 0.5),
    "conditional-i-generative": Method("norm", 0.5),
    "hood": Method("hood", 0.5),
    "hood-bank": Method("hood", 0.5),
    "oe": Method("softmax", 0.5),
    "energy": Method("energy", 0.01),
    "k-base": Method("softmax", 0),
}
SCORES = (
    "norm",
    "hood",
    "softmax",
    "odin",
    "mahalanobis",
    "energy",
    "react",
    "outlier-distance",
    "combined",
    "joint",
)


def _setting(default: Any, help: str, allowed: Collection[str] | str = ()) -> Any:
    """Declares a field of Settings, from which `condi train` also makes a flag.

    `allowed` is the choices, or an interval such as "[0, 1)".
    """
    return field(default=default, metadata={"help": help, "allowed": allowed})


@dataclass(frozen=True)
class Settings:
    """Everything that decides how a detector is trained and how it scores. It is immutable.

    Each field is a flag of `condi train`, with `_` for `-`. The defaults here are those for feature
    vectors. `train_files` changes some of them for images and for text.

    Args:
        method: The loss that is added to the cross-entropy: "conditional-i",
            "conditional-i-generative", "hood", "hood-bank", "oe", "energy", or "k-base" for none.
            `condi.training.methods` has their formulas.
        epochs: The number of passes over the inliers.
        seed: Fixes every random choice of the run.
        holdout: The fraction of the inliers, up to 5,000 rows, that is kept out of training to set
            the threshold.
        plain_holdout: Hold out rows purely at random. Otherwise the copies of a row stay together,
            and a rare class has up to a third of its rows held out.
        batch_size: Inliers in a step, summed over all processes.
        outlier_batch_size: Outliers in a step, summed over all processes. It is also the length of
            each class's queue.
        optimizer: "adam", or "sgd" with Nesterov momentum 0.9.
        learning_rate: The initial rate, which falls to 0 along a cosine.
        weight_decay: The L2 penalty.
        precision: "float32", or "bfloat16" or "float16" for mixed precision. None means mixed on a
            GPU and float32 on a CPU.
        weight: The factor on the method's loss. For HSIC it is 16384 times the paper's lambda. None
            means the method's default, which for HSIC is half its number of rows.
        warmup_epochs: HSIC's weight rises from 0 over this many epochs. None means a fifth of all.
        kernel: HSIC's kernel: "gaussian", "imq" or "linear".
        sigma: The kernel's bandwidth. None means that it is measured during the warm-up.
        classes_per_step: Conditional-i averages over this many random classes in a step, as the
            paper does. None means all classes.
        margin_in: The method "energy" penalises inliers whose energy is above this.
        margin_out: The method "energy" penalises outliers whose energy is below this.
        score: The detector's default score: "joint", "combined", "hood", "norm", "softmax", "odin",
            "mahalanobis", "energy", "react" or "outlier-distance". docs/scores.md has their
            formulas.
        odin_temperature: The score "odin" divides the logits by this.
        odin_epsilon: The size of the input perturbation for "odin", or 0 for none.
        mahalanobis_epsilon: The same for "mahalanobis".
        react_percentile: The score "react" clips the features at this percentile of the training
            inliers' features.
        model: "mlp", "gru", "resnet-18", "wrn-DEPTH-WIDTH", or the name or folder of a pretrained
            model of timm or Hugging Face. None chooses by the data. This and the settings below
            apply only to data that condi reads from files.
        image_size: Images are scaled and cropped to a square with this side. None means their
            median short side, kept between 8 and 64, or a pretrained model's own size.
        augment: Whether training images are shifted and mirrored at random.
        cutmix: CutMix's alpha for the outliers of "conditional-i-generative", or 0 for no CutMix.
        tokens: How text is split: into "words", at "spaces", or into runs of "letters".
        max_tokens: Each text is cut to this many tokens.
        vocabulary: The most words that get an embedding of their own. The commonest are taken.
        match_lengths: Whether training also takes parts of the inliers' texts, and joins or cuts
            the outliers to the same lengths, so that the detector does not go by length.
        fine_tune: Whether a pretrained model is trained. Otherwise it is frozen, and an MLP is
            trained on its embeddings.

    Raises:
        InputError: If a value has the wrong type or is out of range.

    Example:
        >>> import condi
        >>> settings = condi.Settings(method="oe", epochs=5)
        >>> settings.method, settings.batch_size
        ('oe', 64)
    """

    method: str = _setting("conditional-i", "How to train.", tuple(METHODS))
    epochs: int = _setting(30, "Passes over the inliers.", "[1, inf)")
    seed: int = _setting(0, "Fixes the whole run.", "[0, 4294967296)")
    holdout: float = _setting(
        0.1, "Share of inliers that set the threshold, up to 5,000.", "[0, 1)"
    )

    batch_size: int = _setting(64, "Inliers a step, over all processes.", "[2, inf)")
    outlier_batch_size: int = _setting(
        64, "Outliers a step, and the length of a queue.", "[2, 8192]"
    )
    optimizer: str = _setting("adam", "SGD has Nesterov momentum 0.9.", ("adam", "sgd"))
    learning_rate: float = _setting(3e-3, "It falls along a cosine.", "(0, inf)")
    weight_decay: float = _setting(0.0, "L2 penalty.", "[0, inf)")
    precision: str | None = _setting(
        None, "By default mixed on a GPU, and float32 on a CPU.", ("float32", "bfloat16", "float16")
    )

    weight: float | None = _setting(
        None, "Of the outlier loss. For HSIC, 16384 times the paper's lambda.", "[0, inf)"
    )
    warmup_epochs: float | None = _setting(
        None, "HSIC's weight rises over these. By default a fifth of all.", "[0, inf)"
    )
    kernel: str = _setting("gaussian", "Of HSIC.", ("gaussian", "imq", "linear"))
    sigma: float | None = _setting(
        None, "The bandwidth. By default set from the features during warm-up.", "(0, inf)"
    )
    classes_per_step: int | None = _setting(
        None, "Sample classes as the paper does. By default all.", "[1, inf)"
    )
    margin_in: float = _setting(-15.0, "Energy that inliers should stay below.", "(-inf, inf)")
    margin_out: float = _setting(-5.0, "Energy that outliers should stay above.", "(-inf, inf)")

    score: str = _setting("joint", "The detector's score.", SCORES)
    odin_temperature: float = _setting(1000.0, "Divides the logits.", "(0, inf)")
    odin_epsilon: float = _setting(0.0, "ODIN's step on the input.", "[0, inf)")
    mahalanobis_epsilon: float = _setting(0.0, "Mahalanobis's step on the input.", "[0, inf)")
    react_percentile: float = _setting(99.0, "Where ReAct clips the features.", "(0, 100]")

    # The rest is for data that condi reads from files.
    model: str | None = _setting(
        None, "mlp, gru, resnet-18, wrn-DEPTH-WIDTH, or a pretrained model's name or folder."
    )
    image_size: int | None = _setting(
        None, "Images are scaled and cropped to it. By default their own, up to 64.", "[8, 1024]"
    )
    augment: bool = _setting(True, "Shift and mirror training images.")
    cutmix: float = _setting(
        0.0, "CutMix's alpha for generated outliers, or 0 for none.", "[0, inf)"
    )
    tokens: str = _setting(
        "words", "How all text is split; see the manual.", ("words", "spaces", "letters")
    )
    max_tokens: int = _setting(100, "Each text is cut to so many.", "[1, 10000]")
    vocabulary: int = _setting(10_000, "The commonest words of the inliers.", "[1, inf)")
    match_lengths: bool = _setting(True, "Train on texts whose lengths do not give outliers away.")
    fine_tune: bool = _setting(False, "Train a pretrained model too, and not only a head on it.")

    plain_holdout: bool = _setting(False, "Hold out rows with no heed to copies or rare classes.")

    def __post_init__(self) -> None:
        for setting in fields(self):
            value, allowed = getattr(self, setting.name), setting.metadata["allowed"]
            kind = type_of(setting.type)
            if value is None and setting.default is None:
                continue
            if hasattr(value, "item"):  # A NumPy number would not load with weights_only=True.
                object.__setattr__(self, setting.name, value := value.item())
            if type(value) is not kind and (kind, type(value)) != (float, int):
                raise InputError(f"{setting.name} must be of type {kind.__name__}, got {value!r}")
            if allowed and not (
                _within(value, allowed) if isinstance(allowed, str) else value in allowed
            ):
                raise InputError(f"{setting.name} must be in {allowed}, got {value!r}")

    @classmethod
    def preset(cls, name: str, **changes: Any) -> "Settings":
        """Returns the settings of one of the paper's experiments.

        Args:
            name: "cifar-100", "imagenet" or "20ng".
            **changes: Settings that replace the preset's. A `method` among them also selects the
                paper's weight and bandwidth for that method.

        Example:
            >>> import condi
            >>> settings = condi.Settings.preset("cifar-100", epochs=10)
            >>> settings.model, settings.sigma, settings.epochs
            ('wrn-40-2', 5, 10)
        """
        return cls(**(preset_values(name, changes.get("method", cls.method)) | changes))


def type_of(annotation: Any) -> type:
    """The type of a setting without its None: int for both `int` and `int | None`."""
    kind: type = (*get_args(annotation), annotation)[0]
    return kind


def _within(value: float, interval: str) -> bool:
    """Whether the value lies in an interval such as "[0, 1)". A square bracket includes its end."""
    low, high = map(float, interval[1:-1].split(","))
    ends = [end for end, mark in ((low, interval[0]), (high, interval[-1])) if mark in "[]"]
    return low < value < high or value in ends


# For each kind of data, the defaults that differ from those of Settings.
DEFAULTS_BY_KIND: dict[str, dict[str, Any]] = {
    "features": {},
    "table": {},
    "text": {"epochs": 5, "learning_rate": 0.01},
    "images": {
        "optimizer": "sgd",
        "weight_decay": 5e-4,
        "epochs": 100,
        "learning_rate": 0.1,
        "batch_size": 128,
        "outlier_batch_size": 256,
    },
    "a frozen model": {"epochs": 10},
    "fine-tuning": {"epochs": 3, "learning_rate": 5e-5, "batch_size": 32, "outlier_batch_size": 32},
}

_PRESETS: dict[str, dict[str, Any]] = {
    "cifar-100": {"model": "wrn-40-2", "image_size": 32, "mahalanobis_epsilon": 0.0014},
    "imagenet": {
        "model": "resnet-18",
        "image_size": 64,
        "learning_rate": 0.2,
        "batch_size": 256,
        "outlier_batch_size": 512,
        "cutmix": 0.2,
        "odin_epsilon": 0.0014,
        "mahalanobis_epsilon": 0.005,
    },
    "20ng": {
        "model": "gru",
        "tokens": "spaces",
        "warmup_epochs": 1,  # The authors' 5 belong to a run of 100.
        "margin_out": -7.0,
        "odin_temperature": 1e4,
        "mahalanobis_epsilon": 5e-5,
        "react_percentile": 99.9,
    },
}
PRESETS = tuple(_PRESETS)

_WEIGHT_PER_LAMBDA = 16384  # The authors' code multiplies the paper's lambda by it.
# For each method, the paper's (sigma, weight) under each preset, in the order of PRESETS.
_PAPER_SIGMA_AND_WEIGHT: dict[str, list[tuple[float | None, float | None]]] = {
    "conditional-i": [
        (5, 0.03 * _WEIGHT_PER_LAMBDA),
        (4, 0.06 * _WEIGHT_PER_LAMBDA),
        (3, 0.2 * _WEIGHT_PER_LAMBDA),
    ],
    "conditional-i-generative": [
        (5, 0.5 * _WEIGHT_PER_LAMBDA),
        (20, 300 * _WEIGHT_PER_LAMBDA),
        (None, None),
    ],
    "hood": [(5, _WEIGHT_PER_LAMBDA)] * 3,
    "hood-bank": [(5, _WEIGHT_PER_LAMBDA)] * 3,
    "oe": [(None, 0.5), (None, 0.5), (None, 6)],
}


def defaults_for(kind: str, given: dict[str, Any], has_outliers: bool) -> dict[str, Any]:
    """The defaults for a kind of data and the settings that were given, where they differ from
    those of Settings."""
    if not is_built_in(given.get("model")):
        kind = "fine-tuning" if given.get("fine_tune") else "a frozen model"
    alone = "conditional-i-generative" if kind == "images" else "k-base"
    return DEFAULTS_BY_KIND[kind] | ({} if has_outliers else {"method": alone})


def preset_values(name: str, method: str) -> dict[str, Any]:
    """The settings of a preset for one method, where they may differ from those of Settings."""
    if name not in PRESETS:
        raise InputError(f"preset must be in {PRESETS}, got {name!r}")
    sigma, weight = (
        _PAPER_SIGMA_AND_WEIGHT[method][PRESETS.index(name)]
        if method in _PAPER_SIGMA_AND_WEIGHT
        else (None, None)
    )
    defaults = DEFAULTS_BY_KIND["text" if name == "20ng" else "images"] | {"warmup_epochs": 5}
    return defaults | _PRESETS[name] | {"sigma": sigma, "weight": weight}
