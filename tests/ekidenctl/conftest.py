import pytest

from tests.support.checkpoints import write_checkpoint
from tests.support.processes import SHORT_OF_PAGES


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A config's keys for a tiny real model. Tests that keep the pools' sizes compile it once among them."""
    folder = write_checkpoint("qwen3", tmp_path_factory.mktemp("tiny"))
    cache = tmp_path_factory.mktemp("compiled")
    pools = {"prefill": SHORT_OF_PAGES, "decode": SHORT_OF_PAGES}
    return {"model": str(folder), "compile_cache": str(cache), **pools}
