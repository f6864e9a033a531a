"""From the `kv_transfer` key to transports."""

from ekiden.config.schema import Config
from ekiden.config.topology import Group
from ekiden.worker.transport import Transport
from kvtransfer.grpc_transport import GrpcTransport


def make_transports(config: Config, group: Group) -> dict[str, Transport]:
    """One for each of a process's workers, by id."""
    return {member.id: GrpcTransport() for member in group.members}
