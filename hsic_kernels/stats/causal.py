"""Lets causal-learn's algorithms use `independence_test`."""


def register_with_causal_learn(name: str = "hsic") -> str:
    """Registers `independence_test` as one of causal-learn's tests, and returns its name.

    causal-learn hands further keywords of its algorithms on to the test. It takes `kernel`,
    `permutations`, `seed`, which is 0 by default, and `categorical`, the numbers of the columns
    that hold codes of categories.

    Args:
        name: What to pass as `indep_test`.

    Example:
        >>> from causallearn.search.ConstraintBased.PC import pc  # doctest: +SKIP
        >>> graph = pc(data, indep_test=register_with_causal_learn())  # doctest: +SKIP
    """
    try:
        from causallearn.utils.cit import register_ci_test
    except ImportError as error:
        raise ImportError(
            "this needs a causal-learn that has register_ci_test: pip install -U causal-learn"
        ) from error
    from hsic_kernels.stats._causal_learn import HSICTest

    register_ci_test(name, HSICTest)
    return name
