"""The core messages, to and from protobuf."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from itertools import accumulate, chain, compress, count, pairwise
from typing import TypeVar, cast

from ekiden.core.hashing import HASH_BYTES
from ekiden.core.layout import CacheLayout, StateLayout
from ekiden.core.messages import (
    CacheChanges,
    Cancel,
    Command,
    Drain,
    Fetch,
    Hello,
    Load,
    Output,
    Park,
    Report,
    Resume,
    SetRole,
    Source,
    Start,
    Status,
    Tally,
)
from ekiden.core.request import Logprobs, Pace, Request, Sampling, token_array
from ekiden.core.runner import ModelIdentity, RunnerInfo
from ekiden.core.settings import RoleName
from ekiden.core.step import Limits
from ekiden.cost.model import Costs, Link, Links, StepCosts
from ekiden.rpc import worker_pb2 as pb

T = TypeVar("T")

_STATUSES = {status.value: status for status in Status}


def split_hashes(joined: bytes) -> list[bytes]:
    return [joined[start : start + HASH_BYTES] for start in range(0, len(joined), HASH_BYTES)]


def encode_commands(commands: Iterable[Command]) -> pb.Commands:
    return pb.Commands(commands=map(_encode_command, commands))


def decode_commands(message: pb.Commands) -> list[Command]:
    return [_decode_command(command) for command in message.commands]


def encode_hello(hello: Hello) -> pb.News:
    info = hello.info
    return pb.News(
        hello=pb.Hello(
            id=hello.id,
            epoch=hello.epoch,
            role=hello.role,
            pid=hello.pid,
            weights=info.identity.weights,
            vocab_size=info.identity.vocab_size,
            layout=pb.CacheLayout(**asdict(info.identity.layout)),
            limits=pb.Limits(**asdict(info.limits)),
            pages=info.pages,
            host_pages=info.host_pages,
            group=hello.group,
            step_costs=pb.StepCosts(**hello.costs.step._asdict()),
            links=[pb.Link(**link._asdict()) for link in hello.costs.links],
        )
    )


def decode_hello(hello: pb.Hello) -> Hello:
    state = _copy(StateLayout, hello.layout.state) if hello.layout.HasField("state") else None
    layout = replace(_copy(CacheLayout, hello.layout), state=state)
    identity = ModelIdentity(hello.weights, hello.vocab_size, layout)
    info = RunnerInfo(identity, _copy(Limits, hello.limits), hello.pages, hello.host_pages)
    costs = Costs(_copy(StepCosts, hello.step_costs), Links(*(_copy(Link, link) for link in hello.links)))
    return Hello(hello.id, hello.epoch, hello.group, cast(RoleName, hello.role), hello.pid, info, costs)


def encode_report(report: Report) -> pb.News:
    news = pb.News(
        report=pb.Report(
            number=report.number,
            commands_seen=report.commands_seen,
            load=pb.Load(**report.load._asdict()),
            role=report.role,
            costs=pb.StepCosts(**report.costs._asdict()),
            prefill_busy_s=report.prefill_busy_s,
            device=map(_encode_changes, report.device),
            host=_encode_changes(report.host),
            compilations=report.compilations,
            pulled_bytes=report.pulled_bytes,
            draining=report.draining,
            tally=pb.Tally(met=report.tally.met, missed=report.tally.missed),
        )
    )
    if report.outputs:
        _fill_outputs(news.report.outputs, report.outputs)
    return news


def decode_report(report: pb.Report) -> Report:
    return Report(
        report.number,
        report.commands_seen,
        _copy(Load, report.load),
        cast(RoleName, report.role),
        _copy(StepCosts, report.costs),
        report.prefill_busy_s,
        _decode_outputs(report.outputs),
        list(map(_decode_changes, report.device)),
        _decode_changes(report.host),
        report.compilations,
        dict(report.pulled_bytes),
        report.draining,
        Tally(report.tally.met, report.tally.missed),
    )


def encode_sampling(sampling: Sampling) -> pb.Sampling:
    fields = {name: getattr(sampling, name) for name in Sampling.__annotations__}
    fields["logit_bias"] = dict(sampling.logit_bias)
    return pb.Sampling(**fields)


def decode_sampling(message: pb.Sampling) -> Sampling:
    return replace(
        _copy(Sampling, message),
        logit_bias=tuple(sorted(message.logit_bias.items())),
        top_logprobs=message.top_logprobs if message.HasField("top_logprobs") else None,
    )


def _fill_outputs(columns: pb.Outputs, outputs: Sequence[Output]) -> None:
    """In place, since a message is copied once for each that it is put into."""
    ids, tokens, statuses, cached_tokens, errors, logprobs = zip(*outputs, strict=True)
    columns.ids.extend(ids)
    columns.lengths.extend(list(map(len, tokens)))
    columns.tokens.extend(list(chain.from_iterable(tokens)))
    columns.statuses = bytes(statuses)
    columns.cached_tokens.extend(cached_tokens)
    for row in {*compress(count(), errors), *compress(count(), logprobs)}:
        columns.extras[row].error = errors[row]
        columns.extras[row].logprobs.extend(pb.Logprobs(**one._asdict()) for one in logprobs[row])


def _decode_outputs(columns: pb.Outputs) -> list[Output]:
    tokens = columns.tokens[:]
    pieces = [tokens[start:end] for start, end in pairwise(accumulate(columns.lengths[:], initial=0))]
    statuses = map(_STATUSES.__getitem__, columns.statuses)
    outputs = list(map(Output, columns.ids[:], pieces, statuses, columns.cached_tokens[:]))
    for row, extras in columns.extras.items():
        logprobs = [Logprobs(one.chosen, one.top_tokens[:], one.top[:]) for one in extras.logprobs]
        outputs[row] = outputs[row]._replace(error=extras.error, logprobs=logprobs)
    return outputs


def _encode_command(command: Command) -> pb.Command:
    match command:
        case Start(request, source, hand_off, held, expected_tokens):
            start = pb.Start(
                tokens=request.tokens.tobytes(),
                max_length=request.max_length,
                sampling=encode_sampling(request.sampling),
                stop_tokens=request.stop_tokens,
                hash_seed=request.hash_seed,
                page_hashes=b"".join(request.page_hashes),
                source=_encode_source(source),
                hand_off=hand_off,
                held=held,
                expected_tokens=expected_tokens,
                pace=pb.Pace(**asdict(request.pace)),
                min_length=request.min_length,
                grammar=request.grammar,
                lasting_tokens=request.lasting_tokens,
                settled_tokens=request.settled_tokens,
            )
            return pb.Command(id=request.id, start=start)
        case Resume():
            pace, lender = pb.Pace(**asdict(command.pace)), _encode_source(command.source)
            return pb.Command(
                id=command.id, resume=pb.Resume(tokens=command.tokens, pace=pace, source=lender)
            )
        case Fetch():
            return pb.Command(id=command.id, fetch=_encode_source(command.source))
        case SetRole():
            return pb.Command(set_role=command.role)
        case Tally():
            return pb.Command(tally=pb.Tally(**asdict(command)))
        case Drain():
            return pb.Command(drain=pb.Empty())
        case Park():
            return pb.Command(id=command.id, park=pb.Park())
        case Cancel():
            return pb.Command(id=command.id, cancel=pb.Cancel())


def _decode_command(command: pb.Command) -> Command:
    match command.WhichOneof("kind"):
        case "start":
            start = command.start
            request = Request(
                command.id,
                token_array(start.tokens),
                start.max_length,
                decode_sampling(start.sampling),
                frozenset(start.stop_tokens),
                start.hash_seed,
                tuple(split_hashes(start.page_hashes)),
                _copy(Pace, start.pace),
                start.min_length,
                start.grammar,
                start.lasting_tokens,
                start.settled_tokens,
            )
            return Start(request, _decode_source(start), start.hand_off, start.held, start.expected_tokens)
        case "resume":
            resume = command.resume
            return Resume(command.id, resume.tokens[:], _copy(Pace, resume.pace), _decode_source(resume))
        case "fetch":
            return Fetch(command.id, _copy(Source, command.fetch))
        case "set_role":
            return SetRole(cast(RoleName, command.set_role))
        case "tally":
            return _copy(Tally, command.tally)
        case "drain":
            return Drain()
        case "park":
            return Park(command.id)
        case "cancel":
            return Cancel(command.id)
    raise ValueError(f"request {command.id}: the command is of an unknown kind")


def _encode_source(source: Source | None) -> pb.Source | None:
    return pb.Source(**asdict(source)) if source else None


def _decode_source(message: pb.Start | pb.Resume) -> Source | None:
    return _copy(Source, message.source) if message.HasField("source") else None


def _encode_changes(changes: CacheChanges) -> pb.CacheChanges:
    return pb.CacheChanges(stored=b"".join(changes.stored), removed=b"".join(changes.removed))


def _decode_changes(changes: pb.CacheChanges) -> CacheChanges:
    return CacheChanges(split_hashes(changes.stored), split_hashes(changes.removed))


def _copy(flat_record: type[T], message: object) -> T:
    """A dataclass or a named tuple, from a message with the same fields."""
    return flat_record(*(getattr(message, name) for name in flat_record.__annotations__))
