"""Fused HSIC, CKA and MMD for PyTorch."""

from hsic_kernels import dropin, reference
from hsic_kernels.backends import describe_backend
from hsic_kernels.bank import GramBank
from hsic_kernels.distributed import gather_rows
from hsic_kernels.functional import cka, conditional_hsic, gram, hsic, median_bandwidth, mmd
from hsic_kernels.kernels import (
    IMQ,
    Delta,
    Distance,
    Gaussian,
    Kernel,
    Linear,
    Matern,
    Precomputed,
    Radial,
)
from hsic_kernels.modules import HSICLoss, KernelModule
from hsic_kernels.similarity.comparison import Comparison
from hsic_kernels.similarity.models import compare_models
from hsic_kernels.similarity.pairwise import pairwise_cka
from hsic_kernels.similarity.streaming import StreamingCKA
from hsic_kernels.stats.causal import register_with_causal_learn
from hsic_kernels.stats.independence import independence_test
from hsic_kernels.stats.screening import hsic_scores

__version__ = "0.4.0"

__all__ = [
    "IMQ",
    "Comparison",
    "Delta",
    "Distance",
    "Gaussian",
    "GramBank",
    "HSICLoss",
    "Kernel",
    "KernelModule",
    "Linear",
    "Matern",
    "Precomputed",
    "Radial",
    "StreamingCKA",
    "cka",
    "compare_models",
    "conditional_hsic",
    "describe_backend",
    "dropin",
    "gather_rows",
    "gram",
    "hsic",
    "hsic_scores",
    "independence_test",
    "median_bandwidth",
    "mmd",
    "pairwise_cka",
    "reference",
    "register_with_causal_learn",
]
