import pytest
import torch

from drafthead.configs.sections.target import GenerationSettings
from drafthead.models.decoding.sampling import choose_tokens


@pytest.mark.parametrize(
    ("settings", "law"),
    [
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 1}, [1, 4, 2, 3]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"temperature": 1, "top_k": 2}, [0, 4, 0, 3]),
        ({"temperature": 1, "top_p": 0.75}, [0, 4, 2, 3]),
        ({"temperature": 1, "top_k": 3, "top_p": 0.75}, [0, 4, 0, 3]),
    ],
)
def test_evenly_spread_draws_give_the_law(settings, law):
    logits, law = torch.tensor([1.0, 4, 2, 3]).log().expand(1000, 4), torch.tensor(law)
    counts = choose_tokens(logits, GenerationSettings(**settings), torch.arange(1000) / 1000).bincount(minlength=4)
    assert torch.allclose(counts / 1000, law / law.sum(), atol=0.002)
    assert not counts[law == 0].any()
