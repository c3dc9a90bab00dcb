import weakref

import pytest
import torch

from drafthead.models.files.tensors import is_intact, read_tensors, write_cache_in_parts


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_cache_is_written_without_holding_its_parts_and_reads_back_whole(tmp_path, dtype):
    whole = {"final": torch.arange(60).view(20, 3).to(dtype), "tap.1": -torch.arange(100).view(20, 5).to(dtype)}
    given = []

    def parts():
        for start in range(0, 20, 3):
            assert sum(reference() is not None for reference in given) <= 2
            part = {name: tensor[start : start + 3].clone() for name, tensor in whole.items()}
            given.append(weakref.ref(part["final"]))
            yield part

    write_cache_in_parts(tmp_path / "cache", 20, parts())
    torch.testing.assert_close(read_tensors(tmp_path / "cache"), whole, rtol=0, atol=0)
    assert is_intact(tmp_path / "cache")
