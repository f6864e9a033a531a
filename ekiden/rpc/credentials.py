"""What a process shows to the others: a token made from the cluster secret, and maybe a certificate."""

import hashlib
import os
import secrets
import ssl
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Self

from ekiden.config.access import Access, Tls
from ekiden.config.load import read_file
from ekiden.core.errors import EkidenError

TLS_NAME = "ekiden"  # addresses come and go, so every certificate is for this one name

_PRIVATE_FILE = "~/.config/ekiden/cluster-secret"


@dataclass(frozen=True, slots=True, repr=False)
class Pems:
    cert: bytes
    key: bytes
    ca: bytes


@dataclass(frozen=True, slots=True)
class Credentials:
    token: str = field(repr=False)
    beyond_loopback: bool  # other machines cannot know the private file's secret, unless they mount it
    tls: Pems | None

    @classmethod
    def of(cls, config: Access) -> Self:
        token = hashlib.sha256(cluster_secret(config).encode()).hexdigest()  # any secret fits a header
        beyond_loopback = config.cluster_secret is not None or config.allow_no_keys
        return cls(token, beyond_loopback, _read_pems(config.tls) if config.tls else None)


def cluster_secret(config: Access) -> str:
    """The config's, or else this user's own, which is made on first use."""
    if config.cluster_secret:
        return config.cluster_secret
    try:
        path = Path(_PRIVATE_FILE).expanduser()
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            # Of processes that start together, one links its finished file, and all read that one.
            with NamedTemporaryFile("w", dir=path.parent) as draft, suppress(FileExistsError):
                print(secrets.token_hex(32), file=draft, flush=True)
                os.link(draft.name, path)
        if secret := path.read_text().strip():
            return secret
        raise ValueError("the file is empty")
    except (OSError, RuntimeError, ValueError) as error:
        raise EkidenError(
            f"cannot keep a secret in {_PRIVATE_FILE}: {error}. Set `cluster_secret` in the config."
        ) from None


def _read_pems(tls: Tls) -> Pems:
    pems = Pems(*(read_file(Path(path)) for path in (tls.cert, tls.key, tls.ca)))
    try:
        _shake_hands(tls)
    except ssl.SSLError as error:
        raise EkidenError(
            f"tls: {tls.cert} must be a certificate for the name `{TLS_NAME}`, for clients and servers, "
            f"signed by {tls.ca}, and {tls.key} its key, with no passphrase: {error}"
        ) from None
    return pems


def _shake_hands(tls: Tls) -> None:
    """With ourselves, in memory. gRPC would only say, much later, that it cannot connect."""
    one_way, other_way = ssl.MemoryBIO(), ssl.MemoryBIO()
    client, server = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    for context in (client, server):
        context.verify_mode = ssl.CERT_REQUIRED
        context.load_cert_chain(tls.cert, tls.key, password="")
        context.load_verify_locations(tls.ca)
    ends = [
        client.wrap_bio(one_way, other_way, server_hostname=TLS_NAME),
        server.wrap_bio(other_way, one_way, server_side=True),
    ]
    for end in ends * 3:
        with suppress(ssl.SSLWantReadError):
            end.do_handshake()
