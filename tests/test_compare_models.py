"""`compare_models`, against the reference on activations that are collected by hand."""

import copy

import hard_inputs
import pytest
import torch
from helpers import randn
from torch import nn

from hsic_kernels import Gaussian, Linear, Precomputed, compare_models, reference
from hsic_kernels.similarity import recorder

LINEAR = Linear()
LENGTHS = torch.tensor([7, 3, 5, 1, 6, 4, 2, 7])
MASK = torch.arange(7) < LENGTHS[:, None]


@pytest.fixture(autouse=True)
def _seeded():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


@pytest.fixture(params=["copied", "reduced"])
def either_way(request, monkeypatch):
    """Small outputs are copied, and large ones reduced to their Gram matrices inside the hook."""
    if request.param == "reduced":
        monkeypatch.setattr(recorder, "_FEWEST_NUMBERS", 0)


def assert_matches(result, xs, ys, sizes=None, kernel=LINEAR):
    sizes = sizes or [len(xs[0])]

    def hsic(x, y):
        each = zip(x.flatten(1).split(sizes), y.flatten(1).split(sizes), strict=True)
        return sum(len(a) * reference.hsic(a, b, kernel, unbiased=True) for a, b in each)

    expected = [[hsic(x, y) / (hsic(x, x) * hsic(y, y)).sqrt() for y in ys] for x in xs]
    torch.testing.assert_close(result.matrix.double(), torch.tensor(expected), rtol=0, atol=1e-5)
    assert result.rows == sum(sizes)


@torch.no_grad()
def activations(model, x):
    found = []
    for layer in copy.deepcopy(model).eval():
        found.append(x := layer(x.clone()))
    return found


def convolutional():
    layers = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.AdaptiveAvgPool2d(1)
    return nn.Sequential(*layers)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.relu = nn.Linear(6, 6), nn.ReLU(inplace=True)

    def forward(self, x):
        out = self.linear(self.relu(x - 0.1))
        out += x
        return self.relu(out), "other things"


class Text(nn.Module):
    """Its padding is NaN."""

    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(50, 6), nn.Embedding(7, 6)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.dropout, self.unused = nn.Dropout(), nn.Linear(1, 1)

    def forward(self, input_ids, attention_mask=None, labels=None):
        assert labels is None
        x = self.words(input_ids) + self.places(torch.arange(input_ids.shape[1])[None])
        x = x if attention_mask is None else x.masked_fill(~attention_mask[..., None], torch.nan)
        for block in self.blocks:
            x = block(x)[0]
        return {"loss": x.sum(), "hidden": self.dropout(x)}


@pytest.mark.parametrize("kernel", [Linear(), Gaussian()], ids=["linear", "median"])
def test_outputs_that_are_overwritten_later(default_backend, either_way, kernel):
    first, second, x = convolutional(), convolutional()[:3], randn(22, 1, 6, 6)
    options = {"kernel": kernel, "backend": default_backend}
    result = compare_models(first, second, x.split([12, 8, 2]), **options)
    assert_matches(result, activations(first, x[:20]), activations(second, x[:20]), [12, 8], kernel)
    assert (result.layers_x, result.layers_y) == (["0", "1", "2", "3"], ["0", "1", "2"])


@pytest.mark.parametrize("backend", ["cpp", "torch"])
@pytest.mark.parametrize("case", hard_inputs.HARD)
def test_hard_activations_are_reduced_accurately(monkeypatch, case, backend):
    monkeypatch.setattr(recorder, "_FEWEST_NUMBERS", 0)
    x, y, _ = hard_inputs.pair(case, 70, 150)
    options = {"inputs_y": lambda batch: batch[1], "backend": backend}
    assert_matches(compare_models(nn.Identity(), nn.Identity(), [(x, y)], **options), [x], [y])


def test_the_models_are_left_as_they_were():
    model, x = convolutional(), randn(8, 1, 6, 6)
    model[0].eval()
    before = copy.deepcopy(model.state_dict())
    compare_models(model, nn.DataParallel(model), [x])
    with pytest.raises(RuntimeError, match="channels"):
        compare_models(model, model, [x, randn(8, 2, 6, 6)])
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert [module.training for module in model.modules()] == [True, False, True, True, True]
    assert not any(module._forward_hooks for module in model.modules())


def test_a_model_that_writes_to_its_input():
    x = randn(16, 5)
    result = compare_models(nn.ReLU(inplace=True), nn.Identity(), x.split(8))
    assert_matches(result, [randn(16, 5).relu()], [randn(16, 5)], [8, 8])

    class Sometimes(nn.Module):
        def forward(self, x):
            return x.relu_() if len(x) == 6 else x

    with pytest.raises(RuntimeError, match="wrote to its input in some batches"):
        compare_models(Sometimes(), nn.Identity(), x.split(10))


def test_a_model_that_meets_itself_runs_once():
    model, x, calls = convolutional(), randn(8, 1, 6, 6), []
    xs = activations(model, x)
    model.register_forward_hook(lambda *_: calls.append(1))
    assert_matches(compare_models(model, model, [x]), xs, xs)
    assert_matches(compare_models(model, model, [x], layers_y=["2", "0"]), xs, [xs[2], xs[0]])
    assert len(calls) == 2


def test_a_compiled_model():
    model, x = nn.Sequential(nn.Linear(5, 4), nn.Tanh()).eval(), randn(8, 5)
    compiled, xs = torch.compile(model, backend="eager"), activations(model, x)
    model.compile(backend="eager")
    with torch.no_grad():
        model(x)
    assert_matches(compare_models(compiled, model, [x], layers_x=["0"]), xs[:1], xs)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: [x, torch.zeros(8)],
        lambda x: {"image": x, "label": torch.zeros(8), "index": torch.arange(8), "path": "a"},
        lambda x: ({"input": x, "other": x + x.sin()}, None),
        lambda x: x.double().numpy(),
    ],
    ids=["list", "dictionary", "nested", "array"],
)
def test_kinds_of_batch(make):
    model, x = convolutional(), randn(8, 1, 6, 6)
    xs = activations(model, x)
    assert_matches(compare_models(model, model, iter([make(x)])), xs, xs)


def test_default_layers_names_and_repeated_calls():
    model, ids = Text(), torch.randint(50, (8, 7))
    result = compare_models(model, model, [ids], layers_y=["blocks.1.relu", "blocks.*.linear", ""])
    assert result.layers_x == ["words", "blocks.0", "blocks.1"]
    assert result.skipped_x == {"places": "returns shape (1, 7, 6) for a batch of 8 samples"}
    relus = ["blocks.1.relu", "blocks.1.relu#2"]
    assert result.layers_y == [*relus, "blocks.0.linear", "blocks.1.linear", ""]
    assert (result.matrix[2] == 1).tolist() == [False, True, False, False, True]


@pytest.mark.parametrize("left", [False, True], ids=["right", "left"])
@pytest.mark.parametrize("tokens", ["auto", "mean", "first", "last", "each", "flatten"])
def test_padding_is_masked(either_way, tokens, left):
    models, ids = (Text().eval(), Text().eval()), torch.randint(50, (8, 7))
    mask = MASK.flip(1) if left else MASK
    pool = {
        "first": lambda x, real: x[real][:1],
        "last": lambda x, real: x[real][-1:],
        "each": lambda x, real: x[real],
        "flatten": lambda x, real: (x * real[:, None])[None],
    }.get(tokens, lambda x, real: x[real].mean(0, keepdim=True))
    x, y = (torch.cat(list(map(pool, m(ids)["hidden"].detach(), mask))) for m in models)
    options = {"layers_x": "blocks.1", "layers_y": "dropout", "tokens": tokens}
    batch = {"input_ids": ids, "attention_mask": mask, "labels": ids, "token_type_ids": ids}
    assert_matches(compare_models(*models, [batch], **options), [x], [y])
    by_hand = compare_models(*models, [(ids, mask)], mask=lambda pair: pair[1], **options)
    assert_matches(by_hand, [x], [y])


@pytest.mark.filterwarnings("ignore:.*nested tensors", "ignore:enable_nested_tensor")
def test_pytorchs_own_transformer():
    """It drops the padding on its way in, or has its samples in the second dimension."""

    class Encoder(nn.Module):
        def __init__(self, batch_first):
            super().__init__()
            torch.manual_seed(0)
            layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=batch_first)
            self.encoder, self.axis = nn.TransformerEncoder(layer, 2), int(not batch_first)

        def forward(self, x, src_key_padding_mask):
            return self.encoder(x.transpose(0, self.axis), None, src_key_padding_mask)

    batch = {"x": randn(7, 7, 8), "src_key_padding_mask": ~MASK[1:] | (torch.arange(7) == 6)}
    result = compare_models(Encoder(True), Encoder(False), [batch], tokens="each")
    assert result.rows == 27
    torch.testing.assert_close(result.matrix.diagonal(), torch.ones(2))


def test_an_encoder_and_a_decoder_have_masks_of_their_own():
    class Both(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.decoder = nn.Identity(), nn.Identity()

        def forward(self, x, attention_mask, decoder_input_ids, decoder_attention_mask):
            return self.encoder(x), self.decoder(decoder_input_ids)

    x, model = randn(8, 7, 3), Both()
    batch = {"x": x, "attention_mask": MASK, "decoder_input_ids": x.flip(1)}
    result = compare_models(model, model, [batch | {"decoder_attention_mask": MASK.flip(1)}])
    torch.testing.assert_close(result.matrix, torch.ones(2, 2))


IDS = torch.arange(56).view(8, 7) % 50


@pytest.mark.parametrize(
    ("batches", "options", "error", "message"),
    [
        (IDS, {}, TypeError, r"x\.split"),
        ([], {}, ValueError, "no batch of 4 rows"),
        ([IDS[:3]], {}, ValueError, "no batch of 4 rows"),
        ([None], {}, TypeError, "has no tensor; pass inputs_x"),
        ([{"a": IDS, "b": IDS}], {}, ValueError, r"keys \['a', 'b'\].*inputs_x"),
        ([IDS], {"layers_x": ["block.0"]}, ValueError, "no module 'block.0'.*'blocks.0'"),
        ([IDS], {"layers_x": [0]}, TypeError, "names from named_modules"),
        ([IDS], {"layers_y": []}, ValueError, "layers_y must name at least one"),
        ([IDS], {"layers_y": ["blocks"]}, ValueError, r"\['blocks'\] did not run"),
        ([IDS], {"layers_x": ["places"]}, ValueError, r"'places' returns shape \(1, 7, 6\)"),
        ([IDS], {"tokens": "cls"}, ValueError, "tokens must be one of"),
        ([IDS], {"kernel": Precomputed()}, ValueError, "Precomputed"),
        ([IDS], {"mask": lambda _: MASK[0]}, ValueError, r"mask must have shape \(8, tokens\)"),
        ([IDS], {"mask": lambda _: MASK[:, :5]}, ValueError, "the mask is for 5 tokens"),
        ([IDS], {"mask": lambda _: MASK & MASK[:, 1:2]}, ValueError, "sample 3 .* but padding"),
        ([IDS], {"inputs_y": lambda x: x[:6]}, ValueError, "8 rows and .* 6; .* same samples"),
        (
            [{"input_ids": IDS, "attention_mask": MASK}],
            {"inputs_y": lambda b: b | {"attention_mask": MASK.flip(0)}, "tokens": "each"},
            ValueError,
            "different tokenisers",
        ),
    ],
)
def test_errors(batches, options, error, message):
    with pytest.raises(error, match=message):
        compare_models(Text(), Text(), batches, **options)


def test_the_heat_map_has_its_labels(tmp_path):
    result = compare_models(Text(), Text(), [IDS], layers_y=["blocks.*"])
    ax = result.plot(tmp_path / "map.png")
    assert [label.get_text() for label in ax.get_yticklabels()] == result.layers_x
    assert [label.get_text() for label in ax.get_xticklabels()] == ["blocks.0", "blocks.1"]
    assert (ax.images[0].get_array() == result.matrix.numpy()).all()
    assert (tmp_path / "map.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("terminal", "shown"), [(False, True), (True, False), (True, True)])
def test_progress_is_shown_only_on_a_terminal(monkeypatch, capsys, terminal, shown):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("FORCE_COLOR", "1")
    if not terminal:
        monkeypatch.delenv("FORCE_COLOR")
    compare_models(nn.Tanh(), nn.ReLU(), iter(randn(2, 8, 3)), progress=shown)
    assert ("Comparing" in capsys.readouterr().err) == (shown and terminal)
