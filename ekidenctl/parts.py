"""Everything that a worker can be built from."""

from decode_worker.role import DecodeRole
from ekiden.worker.process import Parts
from kvtransfer.choice import make_transports
from kvtransfer.timed_transport import TimedTransport
from prefill_worker.role import PrefillRole

PARTS = Parts({"prefill": PrefillRole(), "decode": DecodeRole()}, make_transports, TimedTransport)
