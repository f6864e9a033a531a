"""The config's keys that say who may reach the cluster."""

from pydantic import Field, field_validator

from ekiden.config.fields import Section, Text


class Access(Section):
    host: Text = "127.0.0.1"
    port: int = Field(default=8000, ge=1, le=65535)
    api_keys: dict[Text, Text] = Field(default_factory=dict)
    admin_key: Text | None = None

    @field_validator("api_keys")
    @classmethod
    def _keys_differ(cls, keys: dict[str, str]) -> dict[str, str]:
        if len(set(keys.values())) < len(keys):
            raise ValueError("two tenants have the same key")
        return keys
