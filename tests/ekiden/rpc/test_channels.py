"""The cluster secret and TLS, between real gRPC servers and channels on loopback."""

import asyncio
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest

from ekiden.config.access import Access
from ekiden.core.errors import EkidenError
from ekiden.rpc import channels
from ekiden.rpc.channels import open_channel, open_server, refusal, secure
from ekiden.rpc.credentials import cluster_secret

OURS, THEIRS = "our secret, with \u00e9 and spaces", "their-secret-0123456789"
KINDS = ("unary_unary", "unary_stream", "stream_unary", "stream_stream")


@pytest.fixture(autouse=True)
def fresh_process(monkeypatch, tmp_path):
    monkeypatch.setattr(channels, "_credentials", None)
    monkeypatch.setenv("HOME", str(tmp_path))


def certificate(folder, label, name="ekiden"):
    """By the command in docs/operations.md."""
    cert, key = str(folder / f"{label}.crt"), str(folder / f"{label}.key")
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 365"
    options = ["-subj", f"/CN={label}", "-addext", f"subjectAltName=DNS:{name}", "-keyout", key, "-out", cert]
    subprocess.run([*command.split(), *options], check=True, capture_output=True)
    return {"cert": cert, "key": key, "ca": cert}


def converse(server_config, client_config, connect=open_channel):
    """Makes a call of each kind. Gives how many reached the service, and the errors of the others."""
    reached, errors = [], []

    async def answer(request, context):
        reached.append(request)
        return b""

    async def run():
        secure(server_config)
        server, address = open_server("127.0.0.1", 0)
        methods = {kind: getattr(grpc, f"{kind}_rpc_method_handler")(answer) for kind in KINDS}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Test", methods)])
        await server.start()
        secure(client_config)
        async with connect(address) as channel:
            for kind in KINDS:
                method = getattr(channel, kind)(f"/Test/{kind}")
                call = method(b"") if kind.startswith("unary") else method()
                try:
                    await (call if kind.endswith("unary") else call.read())
                except grpc.aio.AioRpcError as error:
                    errors.append(error)
        await server.stop(None)

    asyncio.run(run())
    return len(reached), errors


@pytest.mark.parametrize("secret", [None, OURS])
def test_calls_of_every_kind_pass_with_the_same_secret(secret):
    assert converse(Access(cluster_secret=secret), Access(cluster_secret=secret)) == (4, [])


@pytest.mark.parametrize(
    ("secret", "connect"),
    [
        (THEIRS, open_channel),
        (None, open_channel),
        (OURS, lambda address: grpc.aio.insecure_channel(address, [("grpc.enable_http_proxy", 0)])),
    ],
    ids=["another secret", "the private file's", "none"],
)
def test_no_call_passes_without_it(secret, connect):
    reached, errors = converse(Access(cluster_secret=OURS), Access(cluster_secret=secret), connect)
    assert (reached, len(errors)) == (0, 4)
    assert all("cluster_secret" in refusal(error) and OURS not in repr(error) for error in errors)


def test_tls_admits_only_holders_of_the_authoritys_certificates(tmp_path):
    ours, theirs = certificate(tmp_path, "ours"), certificate(tmp_path, "theirs")
    server = Access(tls=ours)
    assert converse(server, server) == (4, [])
    assert converse(server, Access(tls=ours, cluster_secret=THEIRS))[0] == 0
    assert converse(server, Access())[0] == 0

    reached, errors = converse(server, Access(tls=theirs))
    assert reached == 0
    assert "TLS" in refusal(errors[0])

    # This client trusts the server, so it is the server that refuses.
    both = tmp_path / "both.crt"
    both.write_text(Path(ours["ca"]).read_text() + Path(theirs["ca"]).read_text())
    assert converse(server, Access(tls=theirs | {"ca": str(both)}))[0] == 0


def test_wrong_tls_files_stop_the_start(tmp_path):
    good, misnamed = certificate(tmp_path, "good"), certificate(tmp_path, "misnamed", name="worker")
    for tls, message in [
        (misnamed, "Hostname mismatch"),
        (good | {"key": misnamed["key"]}, "KEY_VALUES_MISMATCH"),
        (good | {"ca": misnamed["ca"]}, "CERTIFICATE_VERIFY_FAILED"),
        (good | {"ca": str(tmp_path / "absent")}, "absent: No such file"),
    ]:
        with pytest.raises(EkidenError, match=message):
            secure(Access(tls=tls))


def test_a_worker_beyond_loopback_needs_a_configured_secret():
    with pytest.raises(EkidenError, match="needs a `cluster_secret`"):
        open_server("0.0.0.0", 0)


def test_processes_that_start_together_agree_on_one_private_file(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        (secret,) = set(pool.map(cluster_secret, [Access()] * 8))
    (file,) = (tmp_path / ".config/ekiden").iterdir()
    assert (file.read_text().strip(), file.stat().st_mode & 0o777) == (secret, 0o600)
    assert len(secret) == 64
