"""The whole cluster, from one config."""

import logging
import signal

from ekiden.config.live import LiveConfig
from ekiden.config.schema import Config
from ekiden.config.topology import plan_groups
from ekiden.console import run_until_signalled
from ekiden.core.settings import ROLES
from ekiden.models.source import fetch
from ekiden.models.spec import read_spec
from ekiden.models.split import Split
from ekiden.rpc.channels import secure
from ekidenctl.pools.labels import namespace
from ekidenctl.pools.ray_session import ray_session
from router.port import listen

log = logging.getLogger(__name__)


def serve(live: LiveConfig) -> None:
    config = live.current
    # What can be found wrong without Ray is found first, in a second rather than in twenty.
    plan_groups(config)
    for index in range(config.routers):
        config.check_exposure()
        listen(config.host, config.port + index).close()
    secure(config)
    if config.runner == "jax":
        _check_model(config)

    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    log.info("Starting Ray" if config.ray_address is None else f"Joining Ray at {config.ray_address}")
    with ray_session(config.ray_address, namespace(config)):
        from ekidenctl.pools.controller import Controller

        run_until_signalled(Controller(live).run())


def _check_model(config: Config) -> None:
    spec = read_spec(fetch(config.model, weights=False))
    for pool in map(config.pool, ROLES):
        if pool.most:
            Split(spec, pool.tensor_parallel, pool.data_parallel, pool.expert_parallel)
    if config.ray_address is None:
        fetch(config.model, weights=True)  # once, with a progress bar, rather than by every worker
