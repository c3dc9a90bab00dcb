"""The simulated device notices what it is there to notice."""

import pytest

from support.cuda import NEEDS_SIMULATION, simulated

pytestmark = pytest.mark.slow

CHECKS = """
import pytest, torch
from support import simulated_cuda

first, second = (torch.ones(4, device=f"cuda:{i}") for i in range(2))
for other in (second, torch.ones(4)):
    with pytest.raises(RuntimeError, match="same device"):
        first + other
with simulated_cuda.counting() as tally:
    torch.ones(4).pin_memory().to("cuda", non_blocking=True).view(2, 2).exp()
assert (tally.launches, tally.waits.total()) == (2, 0)
with simulated_cuda.counting() as tally:
    first.sum().item(), first.tolist(), first[first > 0], torch.ones(4).to("cuda")
assert tally.waits.total() == 4
with torch.cuda.stream(torch.cuda.Stream()):
    late = torch.ones(4).to("cuda")
with pytest.raises(RuntimeError, match="another stream"):
    late + 1
"""


@NEEDS_SIMULATION
def test_mixed_devices_and_races_raise_and_waits_are_counted(tmp_path):
    (tmp_path / "checks.py").write_text(CHECKS)
    done = simulated(tmp_path / "checks.py", devices=2)
    assert done.returncode == 0, done.stderr
