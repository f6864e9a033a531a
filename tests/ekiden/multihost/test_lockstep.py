from ekiden.core.request import Sampling, token_array
from ekiden.core.step import Span, StepPlan
from ekiden.multihost.lockstep import pack_plan, unpack_plan
from ekiden.rpc.group_pb2 import Plan


def test_a_plan_survives_the_wire():
    spans = [
        Span(3, 70, 1, None, token_array([4, 0, 9]), Sampling()),
        Span(0, 0, 2, token_array([0, 7]), token_array([0]), None),
        Span(1, 5, 1, token_array([0]), token_array([2]), Sampling(0.7, 0.9, 40, 2**64 - 1)),
    ]
    assert unpack_plan(Plan.FromString(pack_plan(StepPlan(spans, 4)).SerializeToString())) == StepPlan(
        spans, 4
    )
