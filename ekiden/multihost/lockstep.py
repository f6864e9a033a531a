"""A worker on several hosts: the leader has the scheduler, and followers repeat its calls to the runner."""

from collections.abc import Sequence
from dataclasses import asdict

import jax

from ekiden.core.request import Sampling, token_array
from ekiden.core.runner import Frame, Pending, Runner, RunnerInfo
from ekiden.core.step import Span, StepPlan, StepResult
from ekiden.multihost.collectives import Collective, lower_broadcast
from ekiden.multihost.post import Post
from ekiden.rpc.group_pb2 import Call, Letter, Plan


class Share:
    """One host's share of the worker. Every host makes it at the same point of its start-up."""

    def __init__(self, runner: Runner, devices: list[jax.Device]) -> None:
        self.runner = runner
        layout = runner.info.identity.layout
        self._broadcast = Collective(lower_broadcast, devices, layout)
        for size in layout.frame_sizes:
            self.write_pages([0] * size)()

    def write_pages(self, pages: Sequence[int], frame: Frame | None = None) -> Pending[object]:
        """Only the leader has the frame. It reaches the other hosts over the devices' own links."""
        return self.runner.write_pages(pages, self._broadcast(len(pages), frame))

    def follow(self, call: Call) -> None:
        """Outcomes are the leader's to wait for, which has a copy of each."""
        match call.WhichOneof("kind"):
            case "submit":
                self.runner.submit(unpack_plan(call.submit))
            case "read_pages":
                self.runner.read_pages(token_array(call.read_pages))
            case "write_pages":
                self.write_pages(token_array(call.write_pages))


class Leader:
    """A `Runner`. It tells the followers of a call before it makes it, since a launch may wait for them."""

    def __init__(self, share: Share, post: Post, followers: Sequence[int]) -> None:
        self._share = share
        self._post = post
        self._followers = followers

    @property
    def info(self) -> RunnerInfo:
        return self._share.runner.info

    @property
    def compilations(self) -> int:
        return self._share.runner.compilations

    def submit(self, plan: StepPlan) -> Pending[StepResult]:
        self._tell(Call(submit=pack_plan(plan)))
        return self._share.runner.submit(plan)

    def read_pages(self, pages: Sequence[int]) -> Frame:
        self._tell(Call(read_pages=_packed(pages)))
        return self._share.runner.read_pages(pages)

    def write_pages(self, pages: Sequence[int], frame: Frame) -> Pending[object]:
        self._tell(Call(write_pages=_packed(pages)))
        return self._share.write_pages(pages, frame)

    def _tell(self, call: Call) -> None:
        letter = Letter(call=call)
        for host in self._followers:
            self._post.send(host, letter)


def pack_plan(plan: StepPlan) -> Plan:
    def pack(span: Span) -> Plan.Span:
        draw = span.sampling
        return Plan.Span(
            slot=span.slot,
            start=span.start,
            length=span.length,
            tokens=None if span.tokens is None else _packed(span.tokens),
            pages=_packed(span.pages),
            sampling=None if draw is None else Plan.Draw(**asdict(draw)),
        )

    return Plan(spans=map(pack, plan.spans), steps=plan.steps)


def unpack_plan(plan: Plan) -> StepPlan:
    def unpack(span: Plan.Span) -> Span:
        draw = span.sampling
        return Span(
            span.slot,
            span.start,
            span.length,
            token_array(span.tokens) if span.HasField("tokens") else None,
            token_array(span.pages),
            Sampling(draw.temperature, draw.top_p, draw.top_k, draw.seed)
            if span.HasField("sampling")
            else None,
        )

    return StepPlan([unpack(span) for span in plan.spans], plan.steps)


def _packed(ids: Sequence[int]) -> bytes:
    return token_array(ids).tobytes()
