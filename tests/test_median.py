"""The median rule."""

from functools import partial

import hard_inputs
import pytest
import torch
from helpers import (
    assert_close,
    assert_matches_reference,
    randn,
    takes_float64,
    use_backend,
    value_and_gradients,
)

from hsic_kernels import Gaussian, gram, hsic, median_bandwidth, reference
from hsic_kernels.backends.native.cpu import CppBackend
from hsic_kernels.core import bandwidth


def sigmas_and_slopes(x, backend):
    sigmas = median_bandwidth(x := x.detach().requires_grad_(), backend=backend)
    return sigmas.detach(), torch.autograd.grad(sigmas.sum(), x)[0]


def assert_rule(x, backend):
    sigma, slope = sigmas_and_slopes(x[None], backend)
    expected, (expected_slope,) = value_and_gradients(reference.median_sigma, [x.double()])
    assert_close(sigma[0], expected, 1e-12)
    assert_close(slope[0] * randn(seed=99), expected_slope, 1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("case", hard_inputs.HARD)
@pytest.mark.parametrize(("n", "d"), [(2, 3), (5, 1), (200, 1), (131, 40)])
def test_the_very_pair_that_float64_finds(backend, n, d, case, dtype):
    x = hard_inputs.pair(case, n, d)[0].to(dtype)
    x[0, 0] += 1  # No case is constant.
    assert_rule(x, backend)


def test_distances_closer_together_than_float32_can_tell(backend):
    assert_rule(torch.eye(150) + 1e-8 * randn(150, 150), backend)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_long_rows_whose_distances_are_all_alike(backend, dtype):
    x = randn(40, 1500).to(dtype)
    expected = reference.median_sigma(x.double())
    assert_close(median_bandwidth(x[None], backend=backend)[0], expected, 1e-12)


def test_rows_that_differ_by_the_least_that_float32_can(backend):
    steps = torch.randint(40, (60, 2), generator=torch.Generator().manual_seed(0))
    x = torch.cat([torch.ones(60, 1), steps * 2.0**-149], 1)
    sigma = reference.median_sigma(x.double()).item()
    assert median_bandwidth(x[None], backend=backend).item() == pytest.approx(
        sigma, rel=1e-12, abs=0
    )


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("d", [6, 12])
def test_a_median_inside_a_tight_cluster(backend, d, seed):
    # Just over half the pairs lie in one cluster, so a sample may well take the other distances for
    # typical. The rest are a second tight cluster, far from the centre.
    x = randn(60, d, seed=seed) * 1e-2
    x[torch.randperm(60, generator=torch.Generator().manual_seed(seed))[:24]] += 1
    assert_rule(x, backend)
    assert_matches_reference("hsic", (x, x.roll(1, 1) + 1e-2 * randn(60, d, seed=9)), backend)


def test_distances_over_many_orders_of_magnitude(backend):
    # Confident predictions differ by amounts whose squares float32 cannot hold.
    logits = 10 * randn(150, 3)
    logits[:120, 0] += 80
    assert_rule(logits.softmax(1), backend)
    assert_rule(torch.logspace(-35, 35, 150)[:, None], backend)


@pytest.fixture
def sifting(monkeypatch):
    """With smaller blocks, fewer rows count as many."""
    use_backend(monkeypatch, "cpp", CppBackend(block=256))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("case", hard_inputs.HARD)
def test_cpp_sifts_many_rows_for_the_same_pair(sifting, case, dtype):
    x = hard_inputs.pair(case, 1601, (2, 9)[hard_inputs.HARD.index(case) % 2])[0].to(dtype)
    found, expected = (sigmas_and_slopes(x[None], name) for name in ("cpp", "torch"))
    assert_close(found[0], expected[0], 1e-12)
    assert_close(found[1], expected[1], 1e-6)


def test_cpp_finds_the_median_of_many_rows_where_a_sample_cannot(sifting):
    x = randn(5, 1601, 1)
    x[0] = x[0] > 0  # One distance.
    x[1, 3:] = 0  # Hardly any distance.
    x[2] = torch.logspace(-35, -15, 1601)[:, None]
    x[3], x[4, 700] = 1.5, torch.nan
    found, expected = (sigmas_and_slopes(x, name) for name in ("cpp", "torch"))
    assert found[0].tolist() == pytest.approx(expected[0].tolist(), rel=1e-12, abs=0, nan_ok=True)
    for member in range(3):
        assert_close(found[1][member], expected[1][member], 1e-6)


def test_the_lower_median_of_the_distances_that_are_not_zero(backend):
    x = torch.tensor([0.0, 0, 1, 3, 7])  # Distances 1 1 2 3 3 4 6 7 7, and one 0.
    assert sigmas_and_slopes(x.view(1, 5, 1), backend)[0].item() == 3
    x = torch.tensor([0.0, 1, 3, 7])  # 1 2 3 4 6 7
    assert sigmas_and_slopes(x.view(1, 4, 1), backend)[0].item() == 3


def test_tied_pairs_share_the_gradient(backend):
    _, slope = sigmas_and_slopes(torch.tensor([0.0, 0, 0, 2]).view(1, 4, 1), backend)
    assert slope.flatten().tolist() == pytest.approx([-1 / 3, -1 / 3, -1 / 3, 1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("noise", [1e-2, 1e-4])
@pytest.mark.parametrize("name", ["hsic", "cka", "conditional_hsic"])
def test_the_two_parts_of_a_gradient_cancel_before_they_are_rounded(backend, name, noise, dtype):
    hot = torch.eye(2)[torch.arange(70) % 3 % 2]
    y = hot + noise * randn(70, 2)
    inputs = hot.to(dtype), y[None] if name == "conditional_hsic" else y
    if name != "cka" or noise == 1e-2:  # Closer to 1, CKA's gradient is nothing but rounding.
        assert_matches_reference(name, inputs, backend, [True, False], kernel=Gaussian())


@pytest.mark.parametrize("centered", [False, True])
def test_the_same_for_a_gram_matrix(backend, centered):
    hot = torch.eye(2)[torch.arange(70) % 3 % 2]
    weights = hot @ hot.T + 1e-4 * randn(70, 70)
    got, expected = (
        torch.autograd.grad(
            f(x := hot.to(dtype).requires_grad_(), centered=centered), x, weights.to(dtype)
        )[0]
        for f, dtype in (
            (partial(gram, backend=backend), torch.float32),
            (reference.gram, torch.float64),
        )
    )
    assert_close(got, expected, 1e-4)


@pytest.mark.large
def test_the_same_where_the_rule_takes_a_sample(default_backend):
    hot = torch.eye(2)[torch.arange(4200) % 3 % 2]
    y = hot + 1e-3 * randn(4200, 2)
    got, expected = (
        value_and_gradients(partial(hsic, y=y, kernel_y=Gaussian(1.0), backend=name), [rows])[1][0]
        for name, rows in ((default_backend, hot), ("cpp", hot.double()))
    )
    assert_close(got, expected, 1e-4)


@pytest.mark.parametrize("name", ["hsic", "cka", "conditional_hsic"])
def test_members_whose_distances_can_and_cannot_be_used_again(backend, name):
    cases = hard_inputs.ordinary, hard_inputs.far_clusters, hard_inputs.huge, hard_inputs.duplicates
    x, y = (
        torch.stack([hard_inputs.pair(case, 70, 12)[side] for case in cases]) for side in (0, 1)
    )
    assert_matches_reference(name, (x, y), backend, kernel=Gaussian())
    assert_matches_reference(name, (x[0], y), backend, [True, False], kernel=Gaussian())


def test_only_many_ties_cost_float64(default_backend):
    x, y = randn(2, 70, 5)
    assert not takes_float64("paired", x, y, Gaussian(), default_backend)
    assert not takes_float64("paired", x, (y > 0).float(), Gaussian(), default_backend)
    assert takes_float64("paired", (x > 0).float(), y, Gaussian(), default_backend) == (
        default_backend != "torch"
    )


def test_each_input_and_each_entry_has_its_own(backend):
    x, y = randn(2, 40, 3)
    scales = torch.tensor([1.0, 64.0, 1 / 1024])[:, None, None]
    got = hsic(x * scales, y / scales, backend=backend)
    assert_close(got, reference.hsic(x, y).expand(3), 1e-5)
    sigma = reference.median_sigma(x).item()
    assert_close(gram(x, backend=backend), reference.gram(x, Gaussian(sigma)), 1e-6)


@pytest.mark.large
def test_many_rows_use_the_documented_sample(default_backend):
    n = 4500
    x, y = randn(2, n, 1)
    runs = [(i * n // 4096, (i + 1) * n // 4096, i * 40503 % 65536) for i in range(4096)]
    rows = [start + place * (end - start) // 65536 for start, end, place in runs]
    assert len(set(rows)) == 4096

    def by_hand(x):
        distances = torch.pdist(x[rows].double())
        return hsic(x, y, Gaussian(distances.median()), Gaussian(1.0), backend=default_backend)

    value, (gradient,) = value_and_gradients(
        lambda x: hsic(x, y, kernel_y=Gaussian(1.0), backend=default_backend), [x]
    )
    expected, (expected_gradient,) = value_and_gradients(by_hand, [x])
    assert_close(value, expected, 1e-6)
    assert_close(gradient, expected_gradient, 1e-4)


def test_the_sample_sees_periodic_and_rare_labels():
    periodic = (torch.arange(8192) % 2).view(1, -1, 1)
    assert 0.45 < bandwidth.sample(periodic).float().mean() < 0.55
    rare = torch.zeros(8, 50_000, 1)
    rare[range(8), range(1000, 1008)] = 0.25
    assert bandwidth.sample(rare).sum((1, 2)).tolist() == [0.25] * 8


@pytest.mark.parametrize("d", [3, 12, 70])
@pytest.mark.parametrize("name", ["hsic", "conditional_hsic", "gram"])
def test_a_repeated_batch_that_a_hook_copies_for_the_backward_pass(backend, name, d):
    x, y = (t.expand(3, -1, -1) for t in hard_inputs.pair(hard_inputs.ordinary, 70, d)[:2])
    inputs = (x,) if name == "gram" else (x, y)
    assert_matches_reference(name, inputs, backend)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda t: t):
        assert_matches_reference(name, inputs, backend)
