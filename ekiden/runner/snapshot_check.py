"""Before a worker is ready, a snapshot must survive its chip's own way of moving pages.

A snapshot's bytes lie where a kernel expects keys and values. As those, some are NaNs or subnormals,
which an accelerator may change while it only copies them.
"""

from dataclasses import replace

import numpy as np

from ekiden.core.errors import EkidenError
from ekiden.core.step import Span, StepPlan
from ekiden.runner.jax_runner import JaxRunner


def check_snapshots(runner: JaxRunner) -> None:
    """Uses the first slot, and the first two snapshots' worth of pages."""
    layout = runner.info.identity.layout
    saved, moved = range(layout.snapshot_pages), range(layout.snapshot_pages, 2 * layout.snapshot_pages)
    span = Span(0, 0, 1, [runner.info.identity.vocab_size // 2], [moved[0]], None, save=saved)
    [step] = runner.packer.pack(StepPlan([span]))
    runner.forward(step)
    before = runner.first_slot()
    [step] = runner.packer.pack(StepPlan([replace(span, tokens=[0], save=(), restore=moved)]))
    runner.forward(step._replace(restores=()))  # so that the slot holds something else
    for frame in layout.frames(len(saved)):
        runner.write_pages(moved[frame], np.asarray(runner.read_pages(saved[frame])))()
    runner.forward(runner.packer.idle(step.shape)._replace(restores=step.restores))
    if runner.first_slot() != before:
        raise EkidenError(
            "Recurrent state changes on its way through the KV cache's pages on this chip, so cached "
            "prefixes would give wrong tokens. Set `kernels: xla` to serve without the attention kernel."
        )
