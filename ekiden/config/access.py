"""The config's keys that say who may reach the cluster."""

from ipaddress import ip_address
from itertools import chain
from typing import Annotated

from pydantic import BeforeValidator, ConfigDict, Field, ValidationInfo, field_validator

from ekiden.config.fields import NotNegative, Section, Text
from ekiden.core.errors import EkidenError

SECRET_KEYS = ("api_keys", "admin_key", "cluster_secret")

# One key or a list, so that a tenant can change its key with no gap.
_TenantKeys = Annotated[
    list[Text], Field(min_length=1), BeforeValidator(lambda keys: keys if isinstance(keys, list) else [keys])
]


class Tls(Section):
    """Paths of PEM files."""

    cert: Text
    key: Text
    ca: Text


class Access(Section):
    model_config = ConfigDict(hide_input_in_errors=True)

    host: Text = "127.0.0.1"
    port: int = Field(default=8000, ge=1, le=65535)
    shutdown_grace_s: NotNegative = 120
    allow_no_keys: bool = False
    api_keys: dict[Text, _TenantKeys] = Field(default_factory=dict, repr=False)
    admin_key: Text | None = Field(default=None, repr=False)
    cluster_secret: Annotated[Text, Field(min_length=16)] | None = Field(default=None, repr=False)
    secrets_file: Text | None = None
    tls: Tls | None = None

    @field_validator("api_keys")
    @classmethod
    def _keys_differ(cls, tenants: dict[str, list[str]]) -> dict[str, list[str]]:
        keys = [key for own in tenants.values() for key in set(own)]
        if len(set(keys)) < len(keys):
            raise ValueError("two tenants have the same key")
        return tenants

    @field_validator("admin_key", "cluster_secret")
    @classmethod
    def _no_tenant_has_it(cls, secret: str | None, info: ValidationInfo) -> str | None:
        if secret in chain(*info.data.get("api_keys", {}).values()):
            raise ValueError("must differ from every tenant's key")
        return secret

    def check_exposure(self) -> None:
        """Before a router listens."""
        if not (is_loopback(self.host) or self.api_keys or self.allow_no_keys):
            raise EkidenError(
                f"`host: {self.host}` lets other machines in, but there are no `api_keys`. "
                "Add some, or set `allow_no_keys: true` to serve everyone who can reach the port."
            )


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
