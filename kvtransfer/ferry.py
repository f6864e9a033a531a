"""Frames between the hosts of one slice, by a collective permute from one worker's first device to another's.

A permute holds its device until the other end launches it too. This cannot deadlock:

1. Host 0 puts all crossings in one order, and each host launches its own in that order, from one thread.
2. A crossing is booked only once its frame is in hand, and then nothing calls it off. If the receiver
   has lost interest, it takes the frame and drops it.
3. A worker's own programs involve only its own devices, and use only frames whose permutes are launched.

So ahead of the earliest unfinished crossing, at both ends, there are only programs that finish by
themselves. It finishes, and the same then holds for the next. If a host dies, the whole group ends.
"""

import asyncio
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import permutations
from uuid import uuid4

import jax
import numpy as np

from ekiden.config.topology import Member
from ekiden.core.runner import Frame
from ekiden.multihost.collectives import Collective, lower_permute, on_device
from ekiden.multihost.host import Host
from ekiden.multihost.post import Post
from ekiden.rpc.group_pb2 import Crossing, Letter


class Ferry:
    """One host's end. Every host that leads a worker makes one at the same point of its start-up."""

    def __init__(self, host: Host, post: Post) -> None:
        self._host = host
        self._post = post
        self._members = {member.id: member for member in host.group.members}
        self._permutes: dict[tuple[Member, Member], Collective] = {}
        self._cargo: dict[str, Frame] = {}
        self._expected: dict[str, Future[Frame]] = {}
        self._arrivals: dict[str, threading.Event] = {}
        self._watcher = ThreadPoolExecutor(1, "arrivals")
        self._tick = jax.jit(lambda count: count + 1)
        self._zeros = {
            one: on_device(np.zeros((), np.int32), host.devices_of(one)[0]) for one in host.runners
        }
        post.on("booking", self._issue_tickets)
        post.on("ticket", lambda crossing: post.launch(self._cross, crossing))
        post.on("arrived", lambda crossing_id: self._arrival(crossing_id).set())
        self._warm_up()

    def book(self, crossing: Crossing, frame: Frame) -> None:
        """At the source."""
        self._cargo[crossing.id] = frame
        self._post.send(0, Letter(booking=crossing))

    @contextmanager
    def expect(self) -> Iterator[tuple[str, asyncio.Future[Frame]]]:
        """At the receiver: an id for the source to book a crossing under, and the frame that will come."""
        crossing_id = uuid4().hex
        frame = self._expected[crossing_id] = Future[Frame]()
        try:
            yield crossing_id, asyncio.wrap_future(frame)
        finally:
            self._expected.pop(crossing_id, None)

    def _issue_tickets(self, crossing: Crossing) -> None:
        for end in (crossing.source, crossing.receiver):
            self._post.send(self._host.leader_of(self._members[end]), Letter(ticket=crossing))

    def _cross(self, crossing: Crossing) -> None:
        source, receiver = self._members[crossing.source], self._members[crossing.receiver]
        # The prefill worker queues its half first. The other goes on stepping until the device has come
        # to that half, or its streams would stand still for as long as the chunks ahead of it take.
        first, second = (receiver, source) if receiver.role == "prefill" else (source, receiver)
        if first in self._host.runners:
            self._watcher.submit(self._announce, self._tick(self._zeros[first]), crossing.id, second)
        else:
            self._arrival(crossing.id).wait()
            del self._arrivals[crossing.id]

        landed = self._permutes[source, receiver](crossing.pages, self._cargo.pop(crossing.id, None))
        frame = self._expected.pop(crossing.id, None)
        if frame and frame.set_running_or_notify_cancel():
            frame.set_result(landed.addressable_data(0))

    def _announce(self, marker: jax.Array, crossing_id: str, other: Member) -> None:
        marker.block_until_ready()
        self._post.send(self._host.leader_of(other), Letter(arrived=crossing_id))

    def _arrival(self, crossing_id: str) -> threading.Event:
        return self._arrivals.setdefault(crossing_id, threading.Event())  # the news may outrun the ticket

    def _warm_up(self) -> None:
        """All hosts take the pairs in one order, as they will the crossings."""
        host = self._host
        for zero in self._zeros.values():
            self._tick(zero)
        for source, receiver in permutations(host.group.members, 2):
            own = [host.runners[end] for end in (source, receiver) if end in host.runners]
            if len(own) != 1:
                continue
            layout = own[0].info.identity.layout
            devices = [host.devices_of(source)[0], host.devices_of(receiver)[0]]
            self._permutes[source, receiver] = permute = Collective(lower_permute, devices, layout)
            for size in layout.frame_sizes:
                permute(size).block_until_ready()
