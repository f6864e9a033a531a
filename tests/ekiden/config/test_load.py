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


def test_keys_are_not_repeated_in_errors(load):
    for content in ("api_keys: hunter2\n", "api_keys: {a: hunter2, b: hunter2}\n"):
        with pytest.raises(EkidenError, match="api_keys") as error:
            load(content)
        assert "hunter2" not in str(error.value)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(EkidenError, match=r"absent\.yaml: No such file"):
        load_config(tmp_path / "absent.yaml")
