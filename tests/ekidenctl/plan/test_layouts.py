from ekiden.config.schema import Config
from ekidenctl.load.recorder import Window
from ekidenctl.load.workload import open_workload
from ekidenctl.plan.layouts import promising_layouts
from ekidenctl.sim.run import Scenario
from tests.support.paper import hybrid_keys


def test_colocated_serving_is_tried_though_ici_has_no_pools_to_join(tmp_path):
    config = Config(**hybrid_keys(tmp_path, kv_transfer="ici"))
    scenario = Scenario.aimed(config, open_workload(name="8k1k"), Window(20, 20, 60), None, 20)
    [layout] = promising_layouts(scenario, 4)
    assert (layout.prefill.workers, layout.decode.workers, layout.kv_transfer) == (0, 1, "grpc")


def test_a_model_with_experts_is_tried_with_ranks_and_without(tmp_path):
    scenario = Scenario.aimed(
        Config(**hybrid_keys(tmp_path)), open_workload(name="8k1k"), Window(20, 20, 60), None, 40
    )
    splits = [layout for layout in promising_layouts(scenario, 16) if layout.prefill.workers]
    assert {layout.prefill.data_parallel > 1 for layout in splits} == {True, False}
