import pytest

from ekiden.core.errors import EkidenError
from ekidenctl.status.command import status
from tests.support.processes import free_port
from tests.support.scripted_api import WORKER, serve, wait_until


def test_it_shows_the_figures_and_keeps_names_as_text(capsys):
    with serve({}, admin_key="clé", slo={"ttft_ms": 600_000}) as api:
        api.backend.workers = [WORKER | {"id": "[/red]:ok:", "state": "incompatible", "problem": "[b]old"}]
        api.chat()
        wait_until(lambda: api.metric("ekiden_ttft_seconds_count"))
        status(f"{api.url}/v1/", admin_key="clé\n")
    shown = capsys.readouterr().out
    for part in ("org/model: ready", "[/red]:ok:", "[b]old", "25.0%", "100.0% (1 met)", "target 600,000 ms"):
        assert part in shown


def test_each_failure_names_its_cause():
    with serve({}, admin_key="right") as api:
        for url, key, cause in [
            (api.url, None, "EKIDEN_ADMIN_KEY"),
            (api.url, "ri\nght", "line break"),
            (f"{api.url}/elsewhere", "right", "not as an Ekiden router"),
            (f"http://127.0.0.1:{free_port()}", None, "Is a router running"),
            ("localhost:8000", None, "must look like"),
        ]:
            with pytest.raises(EkidenError, match=cause):
                status(url, admin_key=key)
