"""What cuDNN, several GPUs, Apple's clang and Pillow really do, shown without any of them."""

import ctypes
import re
import runpy
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import randn
from PIL import Image
from setuptools import Distribution, Extension
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

import condi
from condi.data import images
from condi.data.seeds import seed_torch
from condi.training import trainer

pytestmark = pytest.mark.usefixtures("one_thread")
ROOT = Path(__file__).parents[1]
CUDNN = torch.backends.cudnn
SEQUENCES = randn(12, 5, 3)


class Encoder(nn.Module):
    """It notes what `look` sees whenever its recurrent layer runs."""

    def __init__(self, kind, look):
        super().__init__()
        seen = self.seen = []

        class Recurrent(kind):
            def forward(self, *arguments, **options):
                seen.append(look())
                return super().forward(*arguments, **options)

        self.first, self.recurrent, self.last = nn.Linear(3, 4), Recurrent(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        return checkpoint(self.encode, x, use_reentrant=False)

    def encode(self, x):
        x = self.first(x)
        start = x[None, :, 0].contiguous()
        state = (start, start) if isinstance(self.recurrent, nn.LSTM) else start
        packed, _ = self.recurrent(pack_sequence(x), hx=state)
        features = self.last(packed.data[-len(x) :])
        self.types = x.dtype, packed.data.dtype, features.dtype
        return features


def train(encoder, **changes):
    settings = condi.Settings(method="k-base", epochs=1, holdout=0, odin_epsilon=0.01, **changes)
    data, model = TensorDataset(SEQUENCES, torch.arange(12) % 2), condi.Classifier(encoder, 4, 2)
    return condi.train(model, data, None, settings, progress=False, device="cpu")


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM, nn.RNN])
def test_no_recurrent_layer_sees_autocast_without_loss_scaling(kind):
    encoder, types = Encoder(kind, lambda: torch.is_autocast_enabled("cpu")), []
    encoder.register_forward_hook(lambda *_: types.append(encoder.types))
    detector = train(encoder, precision="bfloat16")
    assert types[0] == (torch.bfloat16, torch.float32, torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16):
        detector.run(SEQUENCES, ["odin"])
    assert set(encoder.seen) == {False}
    assert not encoder.recurrent._forward_pre_hooks
    assert not encoder.recurrent._forward_hooks


def test_only_the_flags_of_cudnn_that_matter_are_changed(monkeypatch, request):
    def look():
        return CUDNN.conv.fp32_precision, CUDNN.enabled, CUDNN.deterministic, CUDNN.benchmark

    request.addfinalizer(partial(setattr, CUDNN.conv, "fp32_precision", CUDNN.conv.fp32_precision))
    CUDNN.conv.fp32_precision = "ieee"
    monkeypatch.setattr(CUDNN, "benchmark", True)
    encoder, before = Encoder(nn.GRU, look), look()
    detector = train(encoder)
    assert set(encoder.seen) == {("ieee", True, True, False)}
    encoder.seen.clear()
    detector.run(SEQUENCES, ["odin"])
    assert set(encoder.seen) == {before, ("ieee", False, False, True)}
    assert look() == before


def test_the_run_asks_its_own_gpu_and_not_the_current_one(monkeypatch):
    current, seeded = [0], []

    @contextmanager
    def device(chosen):
        current.append(chosen.index)
        yield
        current.pop()

    monkeypatch.setattr(torch.cuda, "device", device)
    monkeypatch.setattr(torch.cuda, "manual_seed", lambda seed: seeded.append(current[-1]))
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda _: current[-1] == 0)
    seed_torch(7, device=torch.device("cuda:1"))
    assert seeded == [1]
    assert trainer._precision(condi.Settings(), torch.device("cuda:1")) == torch.float16


@pytest.mark.skipif(sys.platform != "linux", reason="it imitates macOS with g++")
def test_openmp_with_a_compiler_like_apples(tmp_path, monkeypatch):
    """It refuses a plain -fopenmp, has no omp.h, and links no runtime. torch's is loaded."""
    compiler = tmp_path / "c++"
    compiler.write_text(
        '#!/bin/sh\ncase "$*" in *"-Xpreprocessor -fopenmp"*) ;; *-fopenmp*) exit 1;; esac\n'
        'exec g++ -nostdinc "$@"\n'
    )
    compiler.chmod(0o755)
    for name in "CC", "CXX":
        monkeypatch.setenv(name, str(compiler))
    setup = runpy.run_path(str(ROOT / "setup.py"))
    used = {n for p in ROOT.glob("csrc/*/*") for n in re.findall(r"\bomp_\w+", p.read_text())}
    assert used == set(re.findall(r"omp_\w+", setup["OPENMP_PROBE"]))
    (source := tmp_path / "probe.cpp").write_text(setup["OPENMP_PROBE"])
    monkeypatch.setitem(setup["main"].__globals__, "sys", SimpleNamespace(platform="darwin"))
    extensions = [Extension("probe", [str(source)], language="c++")]
    command = setup["BuildKernels"](Distribution({"ext_modules": extensions}))
    command.build_lib = command.build_temp = str(tmp_path)
    command.ensure_finalized()
    command.run()
    seen = (ctypes.c_int * 2)()
    ctypes.CDLL(command.get_ext_fullpath("probe")).probe(seen)
    assert list(seen) == [1, 1]


def test_the_declared_pillow_reads_every_kind_of_image_that_is_listed(tmp_path):
    oldest = re.search(r'"pillow>=(\d+)\.(\d+)', (ROOT / "pyproject.toml").read_text())
    assert tuple(map(int, oldest.groups())) >= (11, 3)  # Earlier wheels have no AVIF.
    for suffix in images.SUFFIXES:
        Image.new("RGB", (8, 8), (90, 90, 90)).save(path := tmp_path / f"grey{suffix}")
        assert images.decode(path).getpixel((4, 4)) == pytest.approx((90, 90, 90), abs=2)
