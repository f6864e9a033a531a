"""From the `kv_transfer` key to transports."""

from collections.abc import Mapping

from ekiden.config.schema import Config
from ekiden.config.topology import Member
from ekiden.multihost.host import Host
from ekiden.worker.transport import Transport
from kvtransfer.grpc_transport import GrpcTransport
from kvtransfer.ici_transport import make_ici_transports


def make_transports(config: Config, host: Host) -> Mapping[Member, Transport]:
    """One for each worker that the host leads, with every program that it needs compiled."""
    match config.kv_transfer:
        case "grpc":
            return {member: GrpcTransport() for member in host.runners}
        case "ici":
            return make_ici_transports(host)
        case "dcn":
            from kvtransfer.dcn_transport import DcnTransport  # not every build of JAX can import it

            return {
                member: DcnTransport(
                    runner, host.devices_of(member)[0], host.address, config.transfer_timeout_s
                )
                for member, runner in host.runners.items()
            }
