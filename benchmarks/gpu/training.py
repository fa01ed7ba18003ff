"""A few hundred steps of `condi train`, on images or texts that are made on the spot."""

import json
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import contenders
from benchmarks.gpu import exact
from benchmarks.gpu.workloads import CONTRACT, Workload
from condi import cli
from condi.runs import Run
from hsic_kernels import Gaussian, conditional_hsic

CLASSES = 10


def _write(path: Path, kind: str, labels: Any, side: int) -> Path:
    """Each class has a colour and a pattern, or words, of its own. The rest is noise."""
    random = np.random.default_rng(int(labels[0]))
    if kind == "images":
        fixed = np.random.default_rng(99)
        colours = fixed.integers(0, 120, (2 * CLASSES, 1, 1, 3))
        patterns = colours + fixed.integers(0, 60, (2 * CLASSES, side, side, 3))
        images = patterns[labels] + random.integers(0, 75, (len(labels), side, side, 3))
        np.savez(path := path.with_suffix(".npz"), images=images.astype(np.uint8), labels=labels)
        return path
    with (path := path.with_suffix(".jsonl")).open("w", encoding="utf-8") as file:
        for label in labels.tolist():
            words = random.integers(0, 100, random.integers(side // 2, 2 * side))
            text = " ".join(f"w{word}c{label}" if word < 30 else f"w{word}" for word in words)
            print(json.dumps({"text": text, "label": label}), file=file)
    return path


def train(kind: str, device: torch.device, tiny: bool) -> dict[str, Any]:
    """Raises unless the classifier has learned, and the loss is right on the trained features."""
    rows, side = (40, 8) if tiny else (6400 if kind == "images" else 3200, 32)
    with tempfile.TemporaryDirectory() as name:
        folder, labels = Path(name), np.arange(rows) % CLASSES
        options = {
            "inliers": _write(folder / "inliers", kind, labels, side),
            "outliers": _write(folder / "outliers", kind, labels + CLASSES, side),
            "out": folder / "run",
            "device": device,
            "epochs": 6,
        }
        if tiny:
            options |= {"epochs": 2, "batch-size": 18, "outlier-batch-size": 8}
            options |= {"model": "wrn-10-1" if kind == "images" else "gru"}
        start = time.perf_counter()
        cli.main(["train", *(f"--{k}={v}" for k, v in options.items())], standalone_mode=False)
        seconds, state = time.perf_counter() - start, Run(folder / "run").load()
    result = {"steps": state["step"], "seconds": seconds, "epochs": state["history"]}
    if not tiny and (accuracy := state["history"][-1]["held_out_accuracy"]) < 0.8:
        result["error"] = f"the held-out accuracy is only {accuracy:.2f}"

    queue, sigma = (
        state["term"]["criterion.queue"].to(device),
        state["term"]["_extra_state"]["sigma"],
    )
    inputs = queue[0], queue[1:]
    call = contenders.bind(contenders.OURS, conditional_hsic, "gradient", *inputs, Gaussian(sigma))
    expected = partial(exact.conditional_hsic, *inputs, sigma)
    return result | Workload(call, expected, CONTRACT["float32"]).errors()
