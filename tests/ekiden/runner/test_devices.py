from unittest.mock import Mock

import pytest

from ekiden.core.errors import EkidenError
from ekiden.runner import devices


def test_an_accelerator_that_another_process_holds_is_an_error_and_no_reason_to_use_the_cpu(monkeypatch):
    monkeypatch.setattr(devices, "_has_tpu_chips", lambda: False)
    monkeypatch.setattr(devices, "_has_gpu", lambda: True)
    monkeypatch.setattr(devices, "_has_cuda_plugin", lambda: True)
    monkeypatch.setattr(devices, "jax", Mock(devices=Mock(side_effect=RuntimeError("device is busy"))))
    with pytest.raises(EkidenError, match=r"Another process may hold the chips.*device is busy"):
        devices.claim_devices("auto", 1)
