"""A group's name in Ray. It says all that a new controller needs to adopt it, even while it awaits chips."""

import json
from contextlib import suppress
from hashlib import sha256
from typing import NamedTuple, Self

from ekiden.config.live import LIVE_KEYS
from ekiden.config.schema import Config
from ekiden.config.topology import Group, Member
from ekiden.core.settings import ROLES

# A change to any other key replaces the workers, so a new key is safe until it is listed here.
_NOTHING_TO_WORKERS = {
    *LIVE_KEYS,
    *("host", "port", "allow_no_keys", "secrets_file", "shutdown_grace_s", "served_name", "compile_cache"),
    *("remote_prefill", "restart_wait_s", "ray_address", "routers", "worker_addresses"),
}


def namespace(config: Config) -> str:
    """Deployments that share a Ray cluster differ in their port."""
    return f"ekiden-{config.port}"


class Label(NamedTuple):
    namespace: str
    build: str  # a digest of the keys that the workers were started from
    changes_role: bool
    group: Group

    @classmethod
    def of(cls, config: Config, group: Group) -> Self:
        pools = [(pool.engine(), pool.node_resource) for pool in map(config.pool, ROLES)]
        keys = config.model_dump_json(exclude={*_NOTHING_TO_WORKERS, *ROLES}) + json.dumps(pools)
        return cls(namespace(config), sha256(keys.encode()).hexdigest()[:8], config.roles_change, group)

    @classmethod
    def parse(cls, text: str) -> Self | None:
        """None for a name that is someone else's."""
        with suppress(ValueError, TypeError):
            space, build, changes_role, hosts, members = json.loads(text)
            return cls(space, build, changes_role, Group(tuple(Member(*one) for one in members), hosts))
        return None

    def __str__(self) -> str:
        members = [(member.id, member.role, member.devices) for member in self.group.members]
        return json.dumps([*self[:3], self.group.hosts, members])
