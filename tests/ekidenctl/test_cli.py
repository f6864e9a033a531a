import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("modules", "slow"),
    [
        ("ekidenctl.cli", {"grpc", "numpy", "pydantic", "aiohttp", "ray", "jax"}),
        ("ekidenctl.status.fetch, ekidenctl.status.show, ekiden.config.load", {"grpc", "numpy"}),
        ("router.server, ekidenctl.pools.serve, ekidenctl.bench.run, ekidenctl.sim.run", {"ml_dtypes"}),
    ],
)
def test_a_command_loads_no_slow_library_that_it_does_not_use(modules, slow):
    script = f"import sys, {modules}; print(*sys.modules)"
    assert not slow & set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
