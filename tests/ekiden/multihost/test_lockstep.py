import math
from dataclasses import fields

from ekiden.core.request import Sampling, token_array
from ekiden.core.step import History, Midway, Span, StepPlan
from ekiden.multihost.lockstep import pack_plan, unpack_plan
from ekiden.rpc.group_pb2 import Plan


def test_a_plan_survives_the_wire():
    spans = [
        Span(3, 70, 1, None, token_array([4, 0, 9]), Sampling()),
        Span(0, 0, 2, token_array([0, 7]), token_array([0]), None),
        Span(1, 5, 1, token_array([0]), token_array([2]), Sampling(0.7, 0.9, 40, 2**64 - 1)),
        Span(
            2,
            16,
            1,
            token_array([3]),
            token_array([5, 6]),
            Sampling(1.1, 0.5, 2, 3, 0.1, 0.2, 0.3, 1.4, ((0, -math.inf), (9, 2.5)), 0),
            History(token_array([1, 2, 3]), 2),
            True,
            token_array([0, 1]),
            token_array([7, 8]),
            Midway(16, token_array([10, 11])),
            2,
            0,
        ),
    ]
    assert all(getattr(spans[-1], field.name) != field.default for field in fields(Span))
    plan = StepPlan(spans, 4, 3)
    assert unpack_plan(Plan.FromString(pack_plan(plan).SerializeToString())) == plan
