import traceback

import pytest

from ekiden.config.load import load_config
from ekiden.config.schema import Config
from ekiden.core.errors import EkidenError

CLEAN = "model: org/name\nport: 8010\ndecode:\n  workers: 10\napi_keys:\n  no: 0123\n"


@pytest.fixture
def load(tmp_path):
    def load(content, **options):
        path = tmp_path / "c.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(path, **options)

    return load


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        "---\n# a comment\n" + CLEAN.replace("8010", '"8010"  # quoted'),
        CLEAN.replace("workers: 10", "workers: 010") + "prefill:\n  # workers: 2\ntokenizer: null\n",
        '{"model": "org/name", "port": 8010, "decode": {"workers": 10}, "api_keys": {"no": "0123"}}',
    ],
)
def test_a_config_reads_the_same_however_it_was_saved(load, saved):
    assert load(saved) == Config(model="org/name", port=8010, decode={"workers": 10}, api_keys={"no": "0123"})


def test_an_empty_file_gives_the_defaults_and_options_win(load):
    assert load("") == load("# nothing\n") == Config()
    assert load(CLEAN, port=9, model=None).model_dump(include={"model", "port"}) == {
        "model": "org/name",
        "port": 9,
    }


def test_pools_can_share_keys_through_an_anchor(load):
    config = load("prefill: &pool {tensor_parallel: 4}\ndecode: {<<: *pool, workers: 3}\n")
    assert (config.decode.tensor_parallel, config.decode.workers) == (4, 3)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("port: 1\nmodle: x\n", "line 2: modle: unknown key; did you mean model?"),
        (
            "decode:\n  workers: 1\n  tensor-parallel: 2\n",
            "line 3: decode.tensor-parallel: unknown key; did you",
        ),
        ("classes:\n  fast:\n    ttft: 1\n", "line 3: classes.fast.ttft: unknown key; did you mean ttft_ms?"),
        ("tenants:\n  acme: {shares: 2}\n", "line 2: tenants.acme.shares: unknown key; did you mean share?"),
        ("profile:\n  step: {zzz: 1}\n", "line 2: profile.step.zzz: unknown key; use "),
        ("\n\nport: eighty\n", "line 3: port: should be a valid integer"),
        (
            "decode:\n\n  workers: 0\n",
            "line 3: decode.workers: should be greater than or equal to 1, not '0'",
        ),
        ("prefill: {workers: true}\n", "line 1: prefill.workers: should be a valid integer"),
        ("tls:\n  cert: a\n  keys: b\n", "line 3: tls.keys: unknown key; did you mean key?"),
        ("prefill: 2\n", "line 1: prefill: should be lines of `key: value`"),
        ("hardware: tpu\n", "line 1: hardware: should be 'auto', 'cpu'"),
        ("page_size: 24\n", "line 1: page_size: must be a power of two"),
        ("transfer_timeout_s: nan\n", "line 1: transfer_timeout_s"),
        ("worker_addresses:\n  - a:1\n  - nowhere\n", "line 3: worker_addresses.1"),
        ("port: 1\nhost: a\nport: 2\n", "line 3: port is set twice"),
        ("decode:\n\tworkers: 2\n", "line 2: found character '\\t'"),
        ("port:8000\n", "a space after the colon"),
        ("model: !!python/object/apply:os.getcwd []\n", "line 1: could not determine a constructor"),
        (b"model: caf\xe9\n", "not UTF-8"),
        ("a: " + "[" * 5000, "nested too deeply"),
        ("#" * (2 << 20), "at most 1 MiB"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_wrong_config_names_the_key_and_the_line(load, content, message):
    with pytest.raises(EkidenError, match=r"c\.yaml") as error:
        load(content)
    assert message in str(error.value)


@pytest.mark.parametrize(
    "slip",
    [
        "api_keys: hunter2",
        "api_keys: {a: hunter2, b: hunter2}",
        "api_keys: {a: [x, hunter2], b: hunter2}",
        "api_keys: {a: [x, hunter2]}\nadmin_key: hunter2",
        "api_keys: {a: [], b: hunter2}",
        "api_keys: {a: {hunter2: x}}",
        "api_keys: {a:hunter2}",
        "api_keys: {a:hunter2, a:hunter2}",
        "api_keys: {a: hunter2}\nadmin_key: hunter2",
        "cluster_secret: hunter2",
        "{admin_key:hunter2}",
        "admin_key=hunter2: x",
        "admin_key: *hunter2",
        "admin_key: !hunter2",
        "admin_key: !hunter2!x y",
        "admin_key: !!int hunter2",
        "admin_key: !!bool hunter2",
        "admin_key: [hunter2]",
        "api_keys:\ntenants:\n  a: hunter2",
        "port: 8000\n  hunter2",
    ],
)
def test_secrets_are_not_repeated_in_errors(load, slip):
    with pytest.raises(EkidenError, match=r"c\.yaml") as error:
        load(slip)
    assert "hunter2" not in "".join(traceback.format_exception(error.value, limit=0))


def test_secrets_come_from_a_file_beside_the_config_and_stay_out_of_reprs(load, tmp_path):
    (tmp_path / "s.yaml").write_text(
        f"api_keys: {{a: key-a}}\nadmin_key: key-b\ncluster_secret: {'key-c' * 4}"
    )
    config = load("secrets_file: s.yaml\ntenants: {a: {share: 2}}\ntls: {cert: c, key: /k, ca: ~/ca}\n")
    assert (config.api_keys, config.admin_key, config.cluster_secret) == (
        {"a": ["key-a"]},
        "key-b",
        "key-c" * 4,
    )
    assert (config.tls.cert, config.tls.key) == (str(tmp_path / "c"), "/k")
    assert "~" not in config.tls.ca
    assert "key-" not in repr(config) + str(config)


@pytest.mark.parametrize(
    ("secrets", "message"),
    [
        ("# nothing yet\n", "s.yaml: the secrets file is empty"),
        ("api_keys: {a: b}\nport: 1\n", "s.yaml, line 2: a secrets file holds only api_keys"),
        ("\ncluster_secret: short\n", "s.yaml, line 2: cluster_secret: String should have at least 16"),
        ("admin_key: other\n", "c.yaml, line 2: admin_key is also set in"),
    ],
)
def test_a_wrong_secrets_file_is_named(load, tmp_path, secrets, message):
    (tmp_path / "s.yaml").write_text(secrets)
    with pytest.raises(EkidenError, match=message):
        load("secrets_file: s.yaml\nadmin_key: one\n")


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "10.1.2.3", "router.example"])
def test_a_host_beyond_loopback_needs_keys_or_the_users_word(host):
    with pytest.raises(EkidenError, match="allow_no_keys"):
        Config(host=host, admin_key="only").check_exposure()
    Config(host=host, api_keys={"a": "b"}).check_exposure()
    Config(host=host, allow_no_keys=True).check_exposure()
    for loopback in ("127.0.0.2", "::1", "localhost"):
        Config(host=loopback).check_exposure()


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(EkidenError, match=r"absent\.yaml: No such file"):
        load_config(tmp_path / "absent.yaml")
