"""What transformers may do while it loads a model."""

import pytest
from transformers.integrations import hub_kernels

from drafthead.errors import InputError
from drafthead.models.files import loading


def test_a_kernel_is_fetched_only_when_it_is_asked_for(monkeypatch):
    fetched = []
    monkeypatch.setattr(hub_kernels, "get_kernel_hub", lambda name, **_: fetched.append(name), raising=False)
    monkeypatch.delenv(loading.KERNELS_VARIABLE, raising=False)
    loading._guard_hub_kernels.__wrapped__()
    with pytest.raises(InputError, match=r"(?s)`some/kernel`.*USE_HUB_KERNELS=1"):
        hub_kernels.get_kernel_hub("some/kernel")
    monkeypatch.setenv(loading.KERNELS_VARIABLE, "1")
    hub_kernels.get_kernel_hub("other/kernel")
    assert fetched == ["other/kernel"]
