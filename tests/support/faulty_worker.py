"""A decode worker's real command around a slow checksum runner.

SIGUSR1 hangs its device, and SIGUSR2 its event loop.
"""

import signal
import time

from ekiden.worker import process
from ekiden.worker.command import main
from ekiden.worker.engine import Equipment
from ekidenctl.parts import PARTS
from kvtransfer.grpc_transport import GrpcTransport
from tests.support.checksum_runner import COSTS, ChecksumRunner, checksum_info

FOR_EVER_S = 3600
ROLE = PARTS.roles["decode"]


class SlowRunner(ChecksumRunner):
    step_s = 0.1

    def submit(self, plan):
        result = super().submit(plan)
        return lambda: time.sleep(SlowRunner.step_s) or result()


def equip(*_):
    info = checksum_info(pages=512)
    return Equipment(SlowRunner(info, ROLE.shapes(info.limits)), GrpcTransport(), [ROLE], COSTS)


if __name__ == "__main__":
    signal.signal(signal.SIGUSR1, lambda *_: setattr(SlowRunner, "step_s", FOR_EVER_S))
    signal.signal(signal.SIGUSR2, lambda *_: time.sleep(FOR_EVER_S))
    process._equip_timed = equip
    main(process.Parts({"decode": ROLE}, PARTS.transports, PARTS.timed_transport))
