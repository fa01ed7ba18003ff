"""The work on a global batch, shared by 2, 3 and 4 gloo processes on loopback, against one."""

import os
from functools import cache

import pytest
import torch
from conftest import DEFAULTS, INTERPRETED
from helpers import BFLOAT16_VALUE, TOLERANCES, assert_close, run_python
from several_processes import (
    CASES,
    COMPILED,
    LOSSES,
    SAMPLED,
    SIZES,
    Model,
    backends_for,
    penalised,
    train,
)

import hsic_kernels
from hsic_kernels import IMQ, Gaussian, HSICLoss, Linear, Precomputed, cka, hsic, mmd, reference
from hsic_kernels.core.spec import GIVEN, Inputs, Spec
from hsic_kernels.sharing import costs

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def backends(pytestconfig):
    if pytestconfig.getoption("exhaustive") and INTERPRETED:
        return DEFAULTS
    return ["cpp", "torch"]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory, pytestconfig, backends):
    folder = tmp_path_factory.mktemp("ranks")
    compiler = "inductor" if pytestconfig.getoption("exhaustive") else "aot_eager"
    # conftest sets up Triton's interpreter and CUDA's stand-in, before anything imports Triton.
    program = "import conftest; " * (len(backends) > 2) + "import several_processes as p; p.main()"
    with pytest.MonkeyPatch.context() as patch:
        for path in pytestconfig.rootpath, pytestconfig.rootpath / "tests":
            patch.setenv("PYTHONPATH", str(path), prepend=os.pathsep)
        run_python("-c", program, folder, compiler, *backends, timeout=1800)
    found = [torch.load(folder / f"{rank}.pt") for rank in range(4)]
    for rank in range(3):
        found[rank]["death"] = torch.load(folder / f"death-{rank}.pt")
    return found


@cache
def exact(name):
    case = CASES[name]
    x, y = (t.double() if t.is_floating_point() else t for t in (case.x, case.y))
    value, *gradients = case.run(reference, x, y)
    biased = case._replace(unbiased=False).run(reference, x, y)[0]
    return value, value.abs().maximum(biased).norm(), gradients


def assert_is_that_of_one_process(name, found):
    """Process r has weighed its loss by r + 1."""
    (value, size, gradients), case, count = exact(name), CASES[name], len(found)
    values, *own = zip(*(each["results"] for each in found), strict=True)
    assert all(torch.equal(each, values[0]) for each in values)
    tolerances = TOLERANCES[values[0].dtype]
    is_short = case.x.dtype == torch.bfloat16
    assert_close(values[0], value, BFLOAT16_VALUE if is_short else tolerances[0], size)
    for side, (parts, expected) in enumerate(zip(own, gradients, strict=True)):
        if expected is None:
            assert all(part is None for part in parts)
            continue
        # A bandwidth's gradients are averaged, as DistributedDataParallel would.
        got = torch.cat(parts, 1 if expected.dim() == 3 else 0) if side < 2 else sum(parts)
        tolerance = max(tolerances[1], torch.finfo(got.dtype).eps)
        assert_close(got, expected * count * (count + 1) / 2, tolerance)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("name", CASES)
def test_the_value_and_gradients_are_those_of_one_process(ranks, backends, name, size):
    case = CASES[name]
    for backend in backends_for(size, backends):
        found = [rank[size, backend, name] for rank in ranks[-size:]]
        assert_is_that_of_one_process(name, found)
        assert {each["route"] for each in found} == {case.route}
        (passes,) = {each["passes"] for each in found}
        if backend in ("cpp", "torch"):
            assert passes == (case.route == "tiles") * (case.passes if backend == "cpp" else 1)


@pytest.mark.parametrize("size", SIZES)
def test_the_same_call_gives_the_same_bits(ranks, size):
    for rank in ranks[-size:]:
        first, second = rank[size, "cpp", "median rule"], rank[size, "again"]
        torch.testing.assert_close(first["results"], second["results"], rtol=0, atol=0)


def test_the_median_rule_takes_the_sample_of_the_joined_rows(ranks):
    value, *gradients = SAMPLED.run(hsic_kernels, SAMPLED.x.double(), SAMPLED.y.double(), 10)
    values, *parts = zip(*(rank["sampled"]["results"] for rank in ranks), strict=True)
    assert_close(values[0], value, 1e-5)
    for own, expected in zip(parts, gradients, strict=True):
        assert_close(torch.cat(own), expected, 1e-4)


@pytest.mark.parametrize("route", ["tiles", "covariances"])
def test_a_constant_input_gives_zero(ranks, route):
    for rank in ranks:
        assert rank["constant", route]["route"] == route
        assert not any(t.any() for t in rank["constant", route]["results"])


def test_a_learned_sigma_has_its_whole_gradient_in_each_process(ranks):
    for rank in ranks:
        got = rank[4, "cpp", "learned sigma"]["results"][3]
        assert_close(got, 2.5 * exact("learned sigma")[2][2], 1e-4)


def assert_same_training(got, expected):
    for pair in zip(got, expected, strict=True):
        assert_close(*pair, 1e-4)
    assert_close(got[0], expected[0], 1e-5)


@pytest.mark.parametrize("name", LOSSES)
def test_training_under_ddp_is_that_of_one_process(ranks, name):
    _, rows, route = LOSSES[name]
    expected = train(Model(name), rows)
    for size in SIZES:
        for rank in ranks[-size:]:
            assert rank[size, name]["route"] == route
            assert_same_training(rank[size, name]["results"], expected)


@pytest.mark.parametrize(("rows", "gathered_dimensions"), [(280, 1), (281, 2)])
def test_whole_chunks_stay_where_they_are(ranks, rows, gathered_dimensions):
    for rank in ranks:
        results, dimensions = rank["own chunks"][rows]
        assert_same_training(results, train(Model("chunks"), rows))
        assert dimensions == gathered_dimensions


FAULTS = {
    "width": "process 3 has [(40, 4) of torch.float32, (40, 3) of torch.float32]",
    "width, promised": "(40, 3)",
    "width for cka": "(40, 3)",
    "width for mmd": "(40, 3)",
    "width of outliers": "(40, 3)",
    "width of inliers": "(40, 3)",
    "labels": "features and labels must have the same number of rows in each process",
    "rows": "got [40, 40, 40, 40] and [40, 40, 40, 39]",
    "rows, promised": "(39, 4)",
    "broken promise": "must be alike, as equal_shares=True",
    "dimensions": "4 dimensions",
    "another call": "process 3 has [(40, 4) of torch.float32]",
    "sigma": "the same kernels, sigma and estimator",
    "estimator": "the same kernels, sigma and estimator",
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_bad_argument_in_one_process_is_an_error_in_all(ranks, name):
    (error,) = {rank["faults"][name] for rank in ranks}
    assert error.startswith("ValueError")
    assert FAULTS[name] in error


def test_a_failure_in_one_process_is_an_error_in_all(ranks):
    told = "RuntimeError: process 3 failed on its share of the global batch"
    assert [rank["faults"]["failure"] for rank in ranks] == [told] * 3 + ["RuntimeError: no memory"]


def test_a_process_that_dies_gives_the_others_an_error_at_once(ranks):
    for rank in ranks[:3]:
        assert rank["death"].startswith("RuntimeError")
        assert "Timed out" not in rank["death"]


def test_a_process_outside_of_the_group_is_told_so(ranks):
    assert "not a member" in ranks[0]["outside"]
    assert ranks[1]["outside"] is None


@pytest.mark.parametrize("cause", ["other", "retired"])
def test_unlike_back_ends_do_not_mix_their_sums(ranks, cause):
    found = [rank["unlike"][cause] for rank in ranks]
    if cause == "other":  # Each has its own back end's value.
        for each in found:
            assert_close(each["results"][0], found[0]["results"][0], 1e-5)
        found = [{"results": found[0]["results"][:1] + each["results"][1:]} for each in found]
    assert_is_that_of_one_process("learned sigma", found)
    for rank in ranks:
        assert ["whole global batch" in text for text in rank["unlike"]["warnings"]] == [True] * 2


@pytest.mark.parametrize(("route", "kernel"), [("tiles", IMQ(3.0)), ("covariances", Linear())])
def test_second_derivatives(ranks, route, kernel):
    case = CASES["median rule"]
    expected = penalised(lambda x, y: 2 * reference.cka(x, y, kernel), case.x, case.y)
    assert_close(torch.cat([rank["pytorch"][route] for rank in ranks[2:]]), expected, 1e-9)


def test_checkpointing_and_inference(ranks):
    for rank in ranks[2:]:
        found = rank["pytorch"]
        assert torch.equal(found["checkpoint"], found["eager"])
        assert torch.equal(found["no room"], found["eager"])
        assert_close(found["inference"], exact("median rule")[0], 1e-5)


@pytest.mark.parametrize("name", COMPILED)
def test_equal_shares_compile_as_one_graph(ranks, name):
    for rank in ranks[2:]:
        found = rank["pytorch"][f"compiled {name}"]
        assert_same_training(found["results"], train(Model(name), COMPILED[name]))
        # One in each step: the backward pass has found its workspace.
        assert found["passes"] == 2 * (name == "hsic")


def route(mode, kernel, x, y, size, device="cpu", kernel_y=None):
    x, y = (torch.empty((), device=device).expand(shape) for shape in (x, y))
    spec = Spec(mode, kernel.spec, kernel_y or kernel.spec, False, "auto")
    own = Inputs(x.requires_grad_(), y, kernel.sigma, kernel.sigma)
    return costs.choose(spec, own, size, [x.shape[-2] // size] * size)


@pytest.mark.parametrize(
    ("expected", "call"),
    [
        ("whole", ("paired", Gaussian(), (256, 128), (256, 128), 2)),
        ("tiles", ("paired", Gaussian(), (8192, 128), (8192, 128), 2)),
        ("whole", ("paired", Gaussian(), (2048, 128), (2048, 128), 8, "meta")),
        ("tiles", ("paired", Gaussian(), (65536, 128), (65536, 128), 64, "meta")),
        ("members", ("paired", Gaussian(), (64, 256, 128), (64, 256, 128), 4)),
        ("members", ("paired", Gaussian(1.0), (8, 512, 512), (512, 512), 8, "cpu", GIVEN)),
        ("classes", ("class_mean", Gaussian(), (256, 128), (100, 256, 128), 4)),
        ("covariances", ("cka", Linear(), (65536, 128), (65536, 128), 8)),
        ("tiles", ("cka", Linear(), (2048, 50_000), (2048, 50_000), 4)),
    ],
)
def test_the_choice_of_a_route(expected, call):
    assert route(*call) == expected


@pytest.mark.parametrize("function", [hsic, cka, mmd])
def test_one_process_needs_no_group(function):
    x, y = CASES["median rule"].x, CASES["median rule"].y
    assert torch.equal(function(x, y, global_batch=True), function(x, y))


@pytest.mark.parametrize("function", [hsic, cka])
def test_a_gram_matrix_has_no_rows_to_join(function):
    with pytest.raises(ValueError, match=r"global batch .* Precomputed"):
        function(torch.eye(4), torch.eye(4), Linear(), Precomputed(), global_batch=True)
    with pytest.raises(ValueError, match=r"global batch .* Precomputed"):
        HSICLoss(Precomputed(), global_batch=True)
