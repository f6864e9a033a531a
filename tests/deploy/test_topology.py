"""The chart derives its pods by the rules of ekiden/config/topology.py."""

import math
import shutil
from itertools import product

import pytest
import yaml

from ekiden.config.schema import Config
from ekiden.config.topology import CHIPS, Member, form_group, plan_groups, slice_shape
from ekiden.core.errors import EkidenError
from tests.support.helm import CHART, RefusedError, Release, helm

pytestmark = pytest.mark.deploy

HARDWARE = ["cpu", *CHIPS]


def evaluate(folder, template, cases):
    """One of the chart's named templates, on many inputs in one run of Helm."""
    (folder / "templates").mkdir()
    shutil.copy(CHART / "Chart.yaml", folder)
    shutil.copy(CHART / "templates/_topology.tpl", folder / "templates")
    (folder / "templates/cases.yaml").write_text(
        "results:\n{{- range .Values.cases }}\n- {{ include $.Values.name . }}\n{{- end }}"
    )
    return yaml.load(helm("template", folder, name=template, cases=cases), yaml.CSafeLoader)["results"]


def attempt(function, *arguments):
    try:
        return function(*arguments)
    except EkidenError:
        return None


def check_shape(shape, hardware, group):
    if hardware == "cpu":
        assert (shape["hosts"], shape["chips"]) == (1, group.devices_per_host)
        return
    assert shape["hosts"] == group.hosts
    assert math.prod(map(int, shape["topology"].split("x"))) == shape["chips"] * shape["hosts"]
    needed = group.devices_per_host // CHIPS[hardware].devices
    machines = (4,) if hardware == "tpu-v7" else (1, 4, 8)
    assert shape["chips"] == min(chips for chips in machines if chips >= needed)
    assert group.hosts == 1 or shape["topology"] == slice_shape(hardware, group)


def test_the_chart_accepts_and_shapes_each_size_as_the_controller_does(tmp_path):
    alone = [[size] for size in [*range(1, 66), 96, 128, 256, 512, 1024, 2048, 4096]]
    mixed = [
        [large, *[small] * count] for large in (2, 3, 4, 8, 16) for small in (1, 2) for count in (1, 2, 4)
    ]
    cases = [
        {"config": {"hardware": hardware, "devices_per_host": per_host}, "sizes": sizes}
        for hardware, per_host, sizes in product(HARDWARE, [None, 2, 4, 8, 16], [*alone, *mixed, [6, 5, 5]])
    ]
    for case, shape in zip(cases, evaluate(tmp_path, "ekiden.shape", cases), strict=True):
        members = [Member(str(at), "decode", size) for at, size in enumerate(case["sizes"])]
        group = attempt(form_group, Config(**case["config"]), members)
        assert ("obstacle" in shape) == (group is None), (case, shape)
        if group:
            check_shape(shape, case["config"]["hardware"], group)


def test_each_group_of_workers_finds_pods_of_its_shape_and_enough_of_them(tmp_path):
    layouts = [{}, {"data_parallel": 2}, {"tensor_parallel": 4}, {"tensor_parallel": 8, "data_parallel": 2}]
    pools = [{"workers": workers, **layout} for workers in (1, 2, 6) for layout in layouts]
    configs = [
        {"hardware": hardware, "kv_transfer": transfer, "prefill": prefill, "decode": decode}
        for hardware, transfer, prefill, decode in product(HARDWARE, ["grpc", "ici"], pools, pools)
    ]
    planned = [(one, groups) for one in configs if (groups := attempt(plan_groups, Config(**one)))]
    results = evaluate(tmp_path, "ekiden.topology", [{"Values": {"config": one}} for one, _ in planned])
    assert len(results) > 500
    for (config, groups), result in zip(planned, results, strict=True):
        devices = dict.fromkeys(result["groups"], 0)
        for group in groups:
            (name,) = {result["pools"][member.role] for member in group.members}
            check_shape(result["groups"][name], config["hardware"], group)
            devices[name] += group.devices
        per_chip = CHIPS[config["hardware"]].devices if config["hardware"] in CHIPS else 1
        for name, shape in result["groups"].items():
            assert shape["most"] == math.ceil(devices[name] / (shape["hosts"] * shape["chips"] * per_chip))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (
            {"hardware": "tpu-v6e", "decode": {"tensor_parallel": 12}},
            "decode workers .* no slice has 12 chips",
        ),
        ({"hardware": "tpu-v7", "decode": {"tensor_parallel": 8}}, "prefill workers .* half of one"),
        ({"hardware": "tpu-v5e", "kv_transfer": "ici", "decode": {"workers": 2}}, "no slice has 3 chips"),
        ({"kv_transfer": "ici", "prefill": {"workers": 0}}, "prefill.workers is 0"),
        ({"decode": {"workers": 3, "max_workers": 2}}, "from min_workers to max_workers"),
        ({"decode": {"tensor_parallel": 0}}, "tensor_parallel"),
        ({"hardware": "tpu-v4"}, "hardware"),
    ],
)
def test_an_impossible_topology_fails_to_render(config, message):
    with pytest.raises(RefusedError, match=message):
        Release(config=config)


def test_an_empty_pool_needs_no_possible_size():
    config = {"hardware": "tpu-v7", "prefill": {"workers": 0}, "decode": {"tensor_parallel": 8}}
    assert list(Release(config=config).groups) == ["tpu-2x2x1"]
