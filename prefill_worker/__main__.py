"""`python -m prefill_worker`: one prefill worker, with no Ray."""

from ekiden.worker.command import main
from ekiden.worker.process import Parts
from kvtransfer.choice import make_transports
from kvtransfer.timed_transport import TimedTransport
from prefill_worker.role import PrefillRole

if __name__ == "__main__":
    main(Parts({"prefill": PrefillRole()}, make_transports, TimedTransport))
