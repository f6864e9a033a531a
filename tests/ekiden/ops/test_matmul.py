import jax
import numpy as np
import pytest

from ekiden.ops import matmul
from ekiden.ops.bits import load
from tests.support.ops import FP8, temporary_bytes


def test_every_fp8_number_is_widened_exactly():
    bits = np.arange(256, dtype=np.uint8)
    np.testing.assert_array_equal(
        jax.jit(load, static_argnums=1)(bits, FP8), bits.view(FP8).astype(np.float32)
    )


@pytest.mark.parametrize(("rows", "cpu"), [(1, True), (3, True), (20, True), (40, True), (20, False)])
@pytest.mark.parametrize(("dtype", "blocks"), [(FP8, 3), ("int8", 1)])
def test_a_scaled_product_matches_that_of_the_widened_matrix(monkeypatch, rows, cpu, dtype, blocks):
    monkeypatch.setattr(matmul, "on_cpu", lambda: cpu)
    random = np.random.default_rng(0)
    x, values = random.normal(size=(rows, 96)), random.uniform(-127, 127, (40, 96)).astype(dtype)
    scales = random.uniform(1e-3, 1e-2, (40, blocks))
    found = jax.jit(lambda *operands: matmul.matmul(*operands, "float32"))(
        x, matmul.ScaledRows(values, scales)
    )
    wanted = x @ (values.astype(float) * np.repeat(scales, 96 // blocks, axis=1)).T
    np.testing.assert_allclose(found, wanted, atol=2e-5)


@pytest.mark.parametrize("rows", [1, 3, 16])
def test_a_bfloat16_product_is_right_in_either_layout(rows):
    random = np.random.default_rng(0)
    x, kernel = (random.normal(size=shape).astype("bfloat16") for shape in [(rows, 96), (96, 40)])
    wanted = x.astype(float) @ kernel.astype(float)
    np.testing.assert_allclose(matmul.matmul(x, kernel, "float32"), wanted, atol=2e-5)
    np.testing.assert_allclose(matmul.narrow_matmul(x, kernel.T), wanted, atol=2e-5)


@pytest.mark.parametrize("rows", [1, 16])
def test_a_bfloat16_product_does_not_widen_the_matrix(rows):
    x, kernel = (jax.ShapeDtypeStruct(shape, "bfloat16") for shape in [(rows, 1024), (1024, 1024)])
    assert temporary_bytes(lambda *operands: matmul.matmul(*operands, "bfloat16"), x, kernel) < kernel.size


@pytest.mark.parametrize("dtype", [FP8, "int8"])
def test_scaled_matrices_are_widened_one_at_a_time(dtype):
    def layers(x, kernels):
        for kernel in kernels:
            x = matmul.matmul(x, kernel, "float32")
        return x

    values, scales = jax.ShapeDtypeStruct((512, 512), dtype), jax.ShapeDtypeStruct((512, 1), "float32")
    x, kernels = jax.ShapeDtypeStruct((64, 512), "float32"), [matmul.ScaledRows(values, scales)] * 8
    assert temporary_bytes(layers, x, kernels) < 2 * 4 * values.size
