"""Pretrained encoders of images and of text. transformers loads them all, timm's too."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from condi import models
from condi.errors import InputError, import_optional, reading

PADDING = -1  # A tokenizer may use every id from 0 on.
_INPUT_NAMES = {"images": "pixel_values", "text": "input_ids"}


def full_name(name: str, kind: str) -> str:
    """The absolute path of a folder, or the model's name on the Hugging Face Hub."""
    if Path(name).is_dir():
        return str(Path(name).absolute())
    if name.count("/") == 1 and not name.startswith(("/", ".")):
        return name
    if kind == "images" and find_spec("timm"):
        timm = import_optional("timm", "pretrained")
        if timm.is_model(name):
            with reading(name, "a timm model"):
                return str(timm.models.get_pretrained_cfg(name).hf_hub_id or name)
    raise InputError(
        f"the model for {kind} must be {models.CHOICES[kind]}, a folder, or a name on the Hugging "
        f"Face Hub with its owner, as in timm/resnet18.a1_in1k; got {name!r}"
    )


@contextmanager
def _loading(name: str) -> Iterator[Any]:
    """Yields transformers, less its reports on the heads that are left out."""
    library = import_optional("transformers", "pretrained")
    level = library.logging.get_verbosity()
    library.logging.set_verbosity_error()
    try:
        with reading(name, "a pretrained model"), torch.random.fork_rng([]):
            yield library
    finally:
        library.logging.set_verbosity(level)


def tokenizer(name: str) -> Any:
    with _loading(name) as library:
        return library.AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def pixel_format(name: str) -> tuple[int, Tensor, Tensor]:
    """The side of the images that it was trained on, and each channel's mean and spread."""
    with _loading(name) as library:
        processor = library.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        if config := getattr(processor, "data_config", None):  # timm's
            side, *moments = config["input_size"][-1], config["mean"], config["std"]
        else:
            config = processor.to_dict()
            size = config["crop_size" if config.get("do_center_crop") else "size"]
            side = size.get("height") or size["shortest_edge"]
            normalises = config.get("do_normalize", True)
            moments = [config["image_mean"], config["image_std"]] if normalises else [0, 1]
    mean, spread = (torch.tensor(x, dtype=torch.float32).reshape(1, -1, 1, 1) for x in moments)
    return side, mean, spread


class Backbone(nn.Module):
    """Maps standardised images, or token ids with PADDING on the right, to embeddings (n, width).

    A text's embedding is the mean of its tokens' last states. An image's is the model's own pooled
    output, or its class token where the weights have no pooling layer.
    """

    def __init__(self, name: str, kind: str) -> None:
        super().__init__()
        with _loading(name) as library:
            config = library.AutoConfig.from_pretrained(name, trust_remote_code=False)
            # timm may save the size of its head here, which transformers passes a second time.
            (getattr(config, "model_args", None) or {}).pop("num_classes", None)
            model, report = library.AutoModel.from_pretrained(
                name,
                config=config,
                trust_remote_code=False,
                output_loading_info=True,
                dtype=torch.float32,
            )
        missing = set(report["missing_keys"])
        if lacking := sorted(key for key in missing if "pooler" not in key):
            raise InputError(f"{name}: its files lack weights, such as {lacking[0]}")
        if missing:  # Those weights would be random.
            model.pooler = None
        # CLIP and its like have an encoder for each kind.
        model = getattr(model, "vision_model" if kind == "images" else "text_model", model)
        model = model.get_encoder() if model.config.is_encoder_decoder else model
        if getattr(model, "main_input_name", _INPUT_NAMES[kind]) != _INPUT_NAMES[kind]:
            raise InputError(f"{name}: is no model of {kind}")
        self.model, self.kind = model.eval(), kind

    def forward(self, inputs: Tensor) -> Tensor:
        if self.kind == "images":
            outputs = self.model(pixel_values=inputs)
            pooled = getattr(outputs, "pooler_output", None)
            embeddings: Tensor = outputs.last_hidden_state[:, 0] if pooled is None else pooled
            return embeddings.flatten(1)
        inputs = inputs[:, : max(int((inputs != PADDING).sum(1).max()), 1)]
        is_token = inputs != PADDING
        is_token[:, 0] = True  # Some tokenizers give nothing for an empty text.
        states: Tensor = self.model(
            input_ids=inputs.clamp(min=0).long(), attention_mask=is_token.long()
        ).last_hidden_state
        return (states.float() * is_token[..., None]).sum(1) / is_token.sum(1, keepdim=True)

    def checksum(self) -> int:
        """Of its weights, whatever their names and order."""
        return sum(zlib.crc32(p.detach().cpu().numpy().tobytes()) for p in self.parameters())
