"""A prefill worker and a decode worker with real runners, joined by a real transport."""

import asyncio
from contextlib import asynccontextmanager

import numpy as np

from ekiden.config.schema import Config
from ekiden.config.topology import Group, Member
from ekiden.multihost.host import Host
from kvtransfer.choice import make_transports
from tests.support.local_cluster import local_cluster
from tests.support.runners import DEVICES

OWN_DEVICES = {1: DEVICES[:1], 2: DEVICES[1:3], 4: DEVICES[4:]}
KINDS = ["grpc", "dcn", "ici"]


@asynccontextmanager
async def pair(runners, kind, prefill, decode, timeout_s=30):
    """`runners` are by their number of devices, and so are `prefill` and `decode`."""
    members = {Member("prefill-0", "prefill", prefill): runners[prefill]}
    members[Member("decode-0", "decode", decode)] = runners[decode]
    devices = [device for size in sorted((prefill, decode), reverse=True) for device in OWN_DEVICES[size]]
    host = Host(Group(tuple(members)), "127.0.0.1", devices, runners=members)
    transports = await asyncio.to_thread(make_transports, Config(kv_transfer=kind), host)
    for runner in members.values():  # or the last test's pages could stand in for ones that never came
        layout = runner.info.identity.layout
        for page in range(runner.info.pages):
            runner.write_pages([page], np.full(layout.frame_shape(1), 9, layout.frame_dtype))()
    named = [{member.id: value for member, value in each.items()} for each in (members, transports)]
    async with local_cluster(*named, timeout_s=timeout_s) as cluster:
        yield cluster
