import json
import subprocess
import sys

import pytest
import yaml
from typer.testing import CliRunner

from ekiden.config.load import load_config
from ekiden.config.paper import profile_of
from ekiden.core.errors import EkidenError
from ekiden.ops.checks.compare import Verdict
from ekidenctl.cli import app
from tests.support import runners  # noqa: F401  (claims the virtual devices before JAX starts with fewer)
from tests.support.checkpoints import write_checkpoint


@pytest.fixture
def config(tmp_path):
    write_checkpoint("qwen3_5_moe_fp8", tmp_path / "model")
    for weights in (tmp_path / "model").glob("*.safetensors"):
        weights.unlink()
    pools = {"prefill": {"workers": 0}, "decode": {"tensor_parallel": 2, "max_step_tokens": 64}}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump({"model": str(tmp_path / "model"), **pools}))
    return tmp_path / "config.yaml"


def test_every_op_is_checked_and_the_output_is_a_part_of_a_config(config):
    command = [sys.executable, "-c", "from ekidenctl.cli import main; main()", "check", "--config", config]
    output = subprocess.check_output(command, text=True)
    for op in ("attention", "delta rule", "experts"):
        assert f"# {op} (decode), the XLA form against its definition: ok" in output
    measured = yaml.safe_load(output)["profile"]
    assert {"memory_efficiency", "expert_efficiency", "collective_s"} < measured.keys()
    config.write_text(config.read_text() + output)
    profile = profile_of(load_config(config))
    assert {key: getattr(profile, key) for key in measured} == measured


def test_a_wrong_kernel_fails_the_command_and_nothing_is_measured(config, monkeypatch):
    wrong = Verdict("experts", kernel=True, error=0.5, problem="its output is off by 50.0%")
    monkeypatch.setattr("ekidenctl.check.report.judge_ops", lambda *_: [wrong])
    result = CliRunner().invoke(app, ["check", "--config", str(config), "--json"])
    report = json.loads(result.stdout)
    assert (report["passed"], report["profile"]) == (False, {})
    assert report["checks"] == [{"pool": "decode", **wrong._asdict()}]
    assert isinstance(result.exception, EkidenError)
    assert "experts. Set `kernels: xla`" in str(result.exception)
