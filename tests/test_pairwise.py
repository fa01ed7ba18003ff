"""`pairwise_cka` and `StreamingCKA`."""

from collections import Counter

import hard_inputs
import pytest
import torch
from helpers import KERNELS, assert_close, randn, value_and_gradients

from hsic_kernels import IMQ, Gaussian, Linear, StreamingCKA, pairwise_cka, reference
from hsic_kernels.backends import BACKENDS
from hsic_kernels.similarity import sums

each_estimator = pytest.mark.parametrize("unbiased", [False, True], ids=["biased", "unbiased"])


def network(n, widths, seed=0):
    x, layers = randn(n, 6), []
    for depth, width in enumerate(widths):
        layers.append(x := (x @ randn(x.shape[1], width, seed=seed + depth + 1)).tanh() + 1)
    return layers


def one_by_one(xs, ys, *kernels, unbiased=False):
    xs, ys = ([x.reshape(len(x), -1) for x in side] for side in (xs, ys))
    return torch.stack(
        [torch.stack([reference.cka(x, y, *kernels, unbiased=unbiased) for y in ys]) for x in xs]
    )


def assert_matches(xs, ys, backend, *kernels, unbiased=False, tolerance=1e-5):
    got = pairwise_cka(xs, ys, *kernels, unbiased=unbiased, backend=backend)
    expected, biased = (one_by_one(xs, ys or xs, *kernels, unbiased=u) for u in (unbiased, False))
    assert got.shape == expected.shape
    assert ((got - expected).abs() <= tolerance * expected.abs().maximum(biased)).all()


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(sums, "BLOCK_BYTES", 1)


@each_estimator
@pytest.mark.parametrize("kernel", KERNELS)
def test_layers_of_any_shape_in_several_blocks(backend, small_blocks, kernel, unbiased):
    first, second, third = network(131, [24, 1, 9])
    images = first.view(131, 2, 3, 4).contiguous(memory_format=torch.channels_last)
    xs, ys = [images, second[:, 0], third.half()], network(131, [5, 70], seed=9)
    assert_matches(xs, ys, backend, KERNELS[kernel](3.0), unbiased=unbiased)


@each_estimator
@pytest.mark.parametrize("kernel", ["linear", "gaussian"])
@pytest.mark.parametrize("case", hard_inputs.HARD)
def test_hard_inputs_among_easy_ones(backend, case, kernel, unbiased):
    x, y, sigma = hard_inputs.pair(case, 70, 20)
    easy = sigma / 6 * randn(70, 20, seed=5)
    assert_matches([easy, x], [y, easy], backend, KERNELS[kernel](sigma), unbiased=unbiased)


@each_estimator
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_a_list_meets_itself(backend, dtype, unbiased):
    xs = [x.to(dtype) for x in network(200, [40, 3, 7])]
    tolerance = 1e-10 if dtype == torch.float64 else 1e-5
    assert_matches(xs, None, backend, unbiased=unbiased, tolerance=tolerance)
    assert_matches(xs[1:], None, backend, Linear(), IMQ(), unbiased=unbiased, tolerance=tolerance)


@each_estimator
def test_layers_at_any_scale_dead_or_broken(backend, unbiased):
    x, y = network(50, [8, 5])
    xs = [x * 1e10, x * 1e-10, x * 1e25, x * 1e-25, x * 0 + 3, x / 0]
    got = pairwise_cka(xs, [y, y * 1e-10], unbiased=unbiased, backend=backend)
    assert_close(got[:4], reference.cka(x, y, unbiased=unbiased).expand(4, 2), 1e-6)
    assert not got[4].any()
    assert got[5].isnan().all()


def test_a_value_that_is_nearly_all_cancellation(backend):
    x, y = randn(2, 200)
    x = x - x.mean()
    assert_matches([x, y], [y - (x @ y / (x @ x) - 1e-4) * x], backend)


def test_a_layer_that_unbiased_centring_removes_gives_zero(backend):
    x = torch.full((37, 3), 0.3)
    x[5] = torch.tensor([1.7, -0.2, 0.9])
    xs = [x, 1.3 * torch.eye(37)]
    assert not pairwise_cka(xs, [randn(37, 2)], unbiased=True, backend=backend).any()


@each_estimator
@pytest.mark.parametrize("widths", [[64, 2048], None])
def test_each_block_is_computed_once(small_blocks, monkeypatch, widths, unbiased):
    seen, original = Counter(), BACKENDS["cpp"].gram_block

    def spy(problem, inputs, rows, cols, block):
        seen[problem.x.d, rows.start, cols.start] += 1
        original(problem, inputs, rows, cols, block)

    monkeypatch.setattr(BACKENDS["cpp"], "gram_block", spy)
    xs, ys = network(150, [8, 9, 10]), widths and network(150, widths)
    pairwise_cka(xs, ys, Gaussian(), unbiased=unbiased)
    assert len(seen) == 6 * (5 if widths else 3)
    assert set(seen.values()) == {1}


@pytest.mark.parametrize("needs", [[True] * 4, [False, True, False, False]], ids=["all", "one"])
@pytest.mark.parametrize("alone", [False, True])
def test_gradients(alone, needs):
    def gradients(function):
        def compare(a, b, c, sigma):
            return function([a, b + a[:, :3]], None if alone else [c, a], Gaussian(sigma))

        inputs = *network(40, [5, 3, 4]), torch.tensor(2.0)
        return value_and_gradients(lambda *x: compare(*x) + 0 * x[2].sum(), inputs, needs)[1]

    expected = gradients(lambda xs, ys, kernel: one_by_one(xs, ys or xs, kernel))
    for got, wanted in zip(gradients(pairwise_cka), expected, strict=True):
        assert_close(got, wanted, 1e-4, wanted.norm().clamp(min=1e-20))


def test_second_derivatives():
    inputs = [x.double().requires_grad_() for x in network(6, [2, 3])]
    assert torch.autograd.gradgradcheck(lambda a, b: pairwise_cka([a, b], [b.sin()]), inputs)


def test_compile():
    def function(a, b):
        return pairwise_cka([a, b], [b.sin()], Gaussian(), unbiased=True)

    inputs, compiled = (
        network(30, [2, 3]),
        torch.compile(function, fullgraph=True, backend="aot_eager"),
    )
    (got, slopes), (expected, wanted) = (
        value_and_gradients(f, inputs) for f in (compiled, function)
    )
    assert torch.equal(got, expected)
    assert all(map(torch.equal, slopes, wanted))


@pytest.mark.parametrize(
    ("xs", "ys", "error", "message"),
    [
        (randn(5, 2), None, TypeError, "xs must be a list of tensors, got Tensor"),
        ({"a": randn(5)}, None, TypeError, r"pass xs\.values\(\)"),
        ([randn(5)], [], ValueError, "ys must hold at least one"),
        (
            [randn(5), (randn(5),)],
            None,
            TypeError,
            r"xs\[1\] must be a torch.Tensor or a NumPy array, got tuple",
        ),
        ([randn(5)], [randn(5), randn(6)], ValueError, r"xs\[0\] and ys\[1\] .* 5 and 6"),
        ([randn(5), randn()], None, ValueError, r"xs\[1\] must have shape \(n, ...\)"),
        ([randn(5, 2, 0)], None, ValueError, r"xs\[0\] must have at least one column"),
        ([randn(1, 2)], None, ValueError, "n >= 2"),
    ],
)
def test_errors(xs, ys, error, message):
    with pytest.raises(error, match=message):
        pairwise_cka(xs, ys)


def minibatch_cka(x, y, sizes, kernel):
    cross, own_x, own_y = (
        sum(
            size * reference.hsic(first, second, kernel, unbiased=True)
            for size, first, second in zip(sizes, a.split(sizes), b.split(sizes), strict=True)
        )
        for a, b in ((x, y), (x, x), (y, y))
    )
    return cross / (own_x * own_y).sqrt()


@pytest.mark.parametrize("kernel", [Linear(), Gaussian()], ids=["linear", "median"])
def test_streaming_weighs_batches_by_their_rows(default_backend, kernel):
    layers, sizes = network(100, [7, 3, 12]), [64, 4, 32]
    metric = StreamingCKA(kernel, backend=default_backend)
    for batch in zip(*(x.requires_grad_().split(sizes) for x in layers), strict=True):
        metric.update(batch[:1], iter(batch[1:]))
    expected = torch.stack([minibatch_cka(layers[0], y, sizes, kernel) for y in layers[1:]])
    assert_close(metric.compute(), expected[None], 1e-5)
    assert metric.rows == 100
    assert not metric.compute().requires_grad


@pytest.mark.parametrize("sizes", [[600], [8] * 75, [4, 500, 5, 91]], ids=len)
def test_streaming_does_not_lean_on_the_batch_size(sizes):
    # The biased estimator gives about 0.9 in batches of 8 here, and 0.2 on the whole.
    x, y, metric = *randn(2, 600, 100), StreamingCKA()
    y[:, :5] = x[:, :5]
    for batch in zip(x.split(sizes), y.split(sizes), strict=True):
        metric.update(*batch)
    assert metric.compute().item() == pytest.approx(0.05, abs=0.04)


def test_streaming_shapes_follow_the_inputs():
    x, y = network(20, [3, 4])
    metric = StreamingCKA()
    for arguments, shape in (
        ((x, y.double()), ()),
        ((x, [x, y]), (2,)),
        (([x, y, x], y), (3,)),
        (([x, y],), (2, 2)),
    ):
        metric.reset()
        metric.update(*arguments)
        assert metric.compute().shape == shape
        assert metric.compute().dtype == (torch.float32 if shape else torch.float64)


def test_a_refused_batch_changes_nothing():
    x, y = network(20, [3, 4])
    metric = StreamingCKA()
    with pytest.raises(RuntimeError, match="no batch"):
        metric.compute()
    with torch.inference_mode():
        metric.update([x], [y])
    before = metric.compute()
    for arguments, message in (
        (([x[:3]], [y[:3]]), "4 rows or more in each batch, and this one has 3.*drop_last"),
        (([x[:0]], [y[:0]]), "this one has 0"),
        (([x], [y[:9]]), "same number of rows"),
        (([x, x], [y]), r"shape \(1, 1\), and this one \(2, 1\)"),
    ):
        with pytest.raises(ValueError, match=message):
            metric.update(*arguments)
    assert torch.equal(metric.compute(), before)
    metric.update([x], [y])
    assert torch.equal(metric.compute(), before)
    assert metric.rows == 40


def test_a_stream_goes_on_from_its_saved_state(tmp_path):
    x, y = network(60, [3, 4])
    whole, first, second, resumed = (StreamingCKA(Gaussian(2.0)) for _ in range(4))
    for metric, rows in (whole, slice(40)), (whole, slice(40, 60)), (first, slice(40)):
        metric.update([x[rows].double()], y[rows].numpy())
    second.update([x[40:].double()], y[40:])
    torch.save(first.state_dict(), tmp_path / "state.pt")
    resumed.update(x, y)
    resumed.load_state_dict(torch.load(tmp_path / "state.pt"))
    resumed.update([x[40:].double()], y[40:])
    first.merge(second.state_dict())
    for metric in resumed, first:
        assert metric.rows == 60
        torch.testing.assert_close(metric.compute(), whole.compute(), rtol=0, atol=0)
    resumed.load_state_dict(StreamingCKA(Gaussian(2.0)).state_dict())
    assert resumed.rows == 0


def test_a_state_that_does_not_fit_changes_nothing():
    metric, other = StreamingCKA(), StreamingCKA()
    metric.update(network(20, [3, 4]))
    other.update(network(20, [3]))
    with pytest.raises(ValueError, match=r"is for Gaussian\(sigma=2\) .* for Linear\(\)"):
        metric.load_state_dict(StreamingCKA(Gaussian(2.0)).state_dict())
    with pytest.raises(ValueError, match="must come from"):
        metric.load_state_dict({"weight": 1})
    with pytest.raises(ValueError, match=r"shape \(2, 2\), and this one \(1, 1\)"):
        metric.merge(other.state_dict())
    assert metric.rows == 20
