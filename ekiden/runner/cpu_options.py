"""What XLA is told when it compiles for a CPU."""

from typing import Any, TypeAlias

Options: TypeAlias = dict[str, Any]

PLAIN: Options = {
    # At its default level, LLVM unrolls loops over a head of 64 and then leaves them scalar.
    "xla_backend_optimization_level": 2,
    # An upper bound, which does no harm on a CPU with narrower vectors.
    "xla_cpu_prefer_vector_width": 512,
    # The other scheduler reuses temporaries, which then stay in the caches.
    "xla_cpu_enable_concurrency_optimized_scheduler": False,
}


def for_step(tokens: int, dtype: str, plain: bool) -> Options:
    """A step reads pages and narrow matrices in place, inside sums that must stay single loops.

    So neither YNNPACK nor XLA's tree of partial sums may have them: both copy the terms out first.
    """
    # Eigen is the faster for tens of rows, but it has nothing for bfloat16 and takes a batch on one thread.
    # It is also the slower at the small ones of experts and the delta rule, which a `plain` model lacks.
    by_eigen = plain and dtype == "float32" and 1 < tokens <= 64
    return PLAIN | {
        "xla_backend_optimization_level": 3,  # unrolls the sum over a strip, which gains far more
        "xla_cpu_experimental_ynn_fusion_type": "" if by_eigen else "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
        # The second would take the loop over strips for a small one, and run it on one thread.
        # The third, in JAX 0.10, drops barriers before they can keep a loop simple enough to vectorise.
        "xla_disable_hlo_passes": "tree_reduction_rewriter,small-while-loop-hoisting,cse_barrier_expander",
    }
