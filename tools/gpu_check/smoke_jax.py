"""Runs the XLA handler through JAX, forward and backward, against dense attention in float64."""

from functools import partial

from tools.gpu_check.verdict import check_cells
from tools.harness.device import DRY_RUN
from tools.harness.isolation import Cell
from tools.harness.report import Row

CASES = {"bfloat16, size 64": ("bfloat16", 64), "float32, size 40": ("float32", 40)}
_LENGTH = 200


def check(dtype: str, size: int) -> Row:
    # Imported here, so that the first process does not spend seconds on JAX too.
    import jax

    from blocksparse import patterns
    from blocksparse.jax import attention
    from tools.cases import oracle
    from tools.cases.attention import TOLERANCES
    from tools.cases.inputs import normal

    assert DRY_RUN or jax.default_backend() == "gpu", "JAX sees no GPU"
    jax.config.update("jax_default_matmul_precision", "highest")
    layout = patterns.causal().layout(_LENGTH, block_size=64)

    @jax.jit
    def step(q, k, v, d_out):
        out, pull = jax.vjp(partial(attention, layout=layout), q, k, v)
        return [out, *pull(d_out)]

    queries, keys = (2, _LENGTH, 4, size), (2, _LENGTH, 2, size)
    for seed in range(3):  # XLA may replay a later call as a CUDA graph, on other buffers
        arrays = normal(seed, queries, keys, keys, queries, dtype=dtype)
        want = oracle.attention(*arrays, layout.to_mask(), size**-0.5)[:4]
        oracle.assert_close(step(*arrays), want, TOLERANCES[dtype])
    return {}


def main() -> None:
    seconds = 600 if DRY_RUN else 100  # JAX starts, and the handler is compiled at its first use
    check_cells(
        [
            Cell({"table": "smoke-jax", "case": name}, partial(check, *case), seconds)
            for name, case in CASES.items()
        ]
    )


if __name__ == "__main__":
    main()
