"""`python -m decode_worker`: one decode worker, with no Ray."""

from decode_worker.role import DecodeRole
from ekiden.worker.command import main
from ekiden.worker.process import Parts
from kvtransfer.choice import make_transports
from kvtransfer.timed_transport import TimedTransport

if __name__ == "__main__":
    main(Parts({"decode": DecodeRole()}, make_transports, TimedTransport))
