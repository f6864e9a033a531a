"""A worker on several hosts: the leader has the scheduler, and followers repeat its calls to the runner."""

from collections.abc import Mapping, Sequence
from functools import lru_cache

import jax

from ekiden.core.request import Sampling, token_array
from ekiden.core.runner import Frame, Pending, Runner, RunnerInfo
from ekiden.core.step import History, Midway, Span, StepPlan, StepResult
from ekiden.multihost.collectives import Collective, lower_broadcast
from ekiden.multihost.post import Post
from ekiden.rpc import wire, worker_pb2
from ekiden.rpc.group_pb2 import Call, Letter, Masks, Plan

_KEPT_SAMPLINGS = 1024  # more than run at once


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
            case "constrain":
                self.runner.constrain(dict(call.constrain.by_slot))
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

    def constrain(self, masks: Mapping[int, bytes]) -> None:
        self._tell(Call(constrain=Masks(by_slot=masks)))
        self._share.runner.constrain(masks)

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
        history, midway = span.history, span.midway
        return Plan.Span(
            slot=span.slot,
            start=span.start,
            length=span.length,
            tokens=None if span.tokens is None else _packed(span.tokens),
            pages=_packed(span.pages),
            sampling=None if span.sampling is None else _pack_sampling(span.sampling),
            history=None
            if history is None
            else Plan.History(tokens=_packed(history.tokens), prompt_length=history.prompt_length),
            constrained=span.constrained,
            guesses=span.guesses,
            next_token=span.next_token,
            restore=_packed(span.restore) if span.restore else b"",
            save=_packed(span.save) if span.save else b"",
            midway=None if midway is None else Plan.Midway(length=midway.length, pages=_packed(midway.pages)),
        )

    return Plan(spans=map(pack, plan.spans), steps=plan.steps, head_guesses=plan.head_guesses)


def unpack_plan(plan: Plan) -> StepPlan:
    def unpack(span: Plan.Span) -> Span:
        return Span(
            span.slot,
            span.start,
            span.length,
            token_array(span.tokens) if span.HasField("tokens") else None,
            token_array(span.pages),
            _unpack_sampling(span.sampling) if span.HasField("sampling") else None,
            History(token_array(span.history.tokens), span.history.prompt_length)
            if span.HasField("history")
            else None,
            span.constrained,
            token_array(span.restore) or (),
            token_array(span.save) or (),
            Midway(span.midway.length, token_array(span.midway.pages)) if span.HasField("midway") else None,
            span.guesses,
            span.next_token,
        )

    return StepPlan([unpack(span) for span in plan.spans], plan.steps, plan.head_guesses)


@lru_cache(_KEPT_SAMPLINGS)
def _pack_sampling(sampling: Sampling) -> bytes:
    return wire.encode_sampling(sampling).SerializeToString()


@lru_cache(_KEPT_SAMPLINGS)
def _unpack_sampling(packed: bytes) -> Sampling:
    return wire.decode_sampling(worker_pb2.Sampling.FromString(packed))


def _packed(ids: Sequence[int]) -> bytes:
    return token_array(ids).tobytes()
