"""Edits to a running config. On the clock here, each look at the files takes a quarter of a second."""

import asyncio
import pickle

import pytest

from ekiden.config import live as module
from ekiden.config.live import LiveConfig

GOOD = "decode: {workers: 1}\nadmin_key: admin\napi_keys:\n  alice: key-of-alice\n  bob: key-of-bob\n"


@pytest.fixture
def path(tmp_path):
    (tmp_path / "c.yaml").write_text(GOOD)
    return tmp_path / "c.yaml"


@pytest.fixture(autouse=True)
def edits(monkeypatch):
    """What to do after each of the next looks, or None for nothing."""
    steps, now_s = [], [0.0]

    def clock():
        return now_s[0]

    def look(self, real=LiveConfig._look_at_all):
        sights = real(self)
        now_s[0] += 0.25
        if steps and (step := steps.pop(0)):
            step()
        return sights

    monkeypatch.setattr(module, "_PERIOD_S", 0)
    monkeypatch.setattr(module, "monotonic", clock)
    monkeypatch.setattr(LiveConfig, "_look_at_all", look)
    return steps


def after(live, path, text):
    path.write_text(text)
    asyncio.run(live.catch_up())
    return live.current


def test_live_keys_apply_and_the_command_line_still_wins(path):
    live = pickle.loads(pickle.dumps(LiveConfig(path, port=9).with_options(port=10)))
    edited = (
        GOOD.replace("workers: 1", "workers: 3").replace("key-of-bob", "new") + "slo: {ttft_ms: 5}\nport: 1\n"
    )
    path.write_text(edited)
    config = asyncio.run(anext(live.changes()))
    assert (config.decode.workers, config.api_keys["bob"], config.slo.ttft_ms, config.port) == (
        3,
        ["new"],
        5,
        10,
    )
    assert live.current is config


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("", "is empty"),
        ("decode: {workers: 2}\nadmin_key: admin\napi_keys:\n", "going without api_keys needs a restart"),
        (GOOD.replace("admin_key: admin\n", ""), "going without admin_key needs a restart"),
        (GOOD + "model: other\nmax_queue: 5\n", "a change to model needs a restart"),
        (GOOD.replace("workers: 1", "tensor_parallel: 2"), "decode.tensor_parallel needs a restart"),
        (GOOD + "cluster_secret: key-of-the-whole-cluster\n", "cluster_secret needs a restart"),
        (GOOD + "secrets_file: s.yaml\n", "secrets_file needs a restart"),
        (GOOD.replace("key-of-bob", "*key-of-bob"), "line 5: found undefined alias"),
        (GOOD.replace("workers: 1", "workers: 0"), "line 1: decode.workers"),
    ],
)
def test_a_bad_edit_is_reported_and_changes_nothing_until_mended(path, text, problem):
    live = LiveConfig(path)
    good = live.current
    assert after(live, path, text) is good
    assert problem in live.problem
    assert "key-of" not in live.problem
    assert after(live, path, GOOD) is good
    assert live.problem == ""


def test_counts_that_no_hardware_can_have_are_refused(path):
    path.write_text("kv_transfer: ici\n")
    live = LiveConfig(path)
    assert after(live, path, "kv_transfer: ici\nprefill: {workers: 0}\n").prefill.workers == 1
    assert "ici" in live.problem


def test_a_file_that_is_written_slowly_counts_only_when_whole(path, edits):
    live = LiveConfig(path)
    new = GOOD + "max_queue: 7\n"
    path.unlink()
    for length in range(len(new) + 1):
        rest = 1 if new[:length] == GOOD else 11  # half a second where it looks whole, or else three
        edits += [lambda length=length: path.write_text(new[:length]), *[None] * rest]
    asyncio.run(live.catch_up())
    assert (live.current.max_queue, live.problem) == (7, "")


def test_a_file_that_stays_away_is_reported(path):
    live = LiveConfig(path)
    path.unlink()
    asyncio.run(live.catch_up())
    assert "No such file" in live.problem
    assert live.current.api_keys


def test_a_config_map_and_a_secret_swap_their_symlinks(tmp_path):
    def publish(volume, name, version, text):
        """As the kubelet does."""
        folder = tmp_path / volume
        (folder / version).mkdir(parents=True)
        (folder / version / name).write_text(text)
        (folder / "..data_tmp").symlink_to(version)
        (folder / "..data_tmp").replace(folder / "..data")
        if not (folder / name).is_symlink():
            (folder / name).symlink_to(f"..data/{name}")

    config = f"secrets_file: {tmp_path}/secret/s.yaml\n"
    publish("config", "c.yaml", "..1", config)
    publish("secret", "s.yaml", "..1", "api_keys: {alice: a}\n")
    live = LiveConfig(tmp_path / "config/c.yaml")

    publish("config", "c.yaml", "..2", config + "tenants: {bob: {share: 2}}\n")
    asyncio.run(live.catch_up())
    assert "bob has no key" in live.problem

    publish("secret", "s.yaml", "..2", "api_keys: {alice: a, bob: b}\n")
    asyncio.run(live.catch_up())
    assert (live.current.tenants["bob"].share, live.current.api_keys["bob"], live.problem) == (2, ["b"], "")
