import pytest

from drafthead.eval.report.training_curve import read_curve
from support import tiny


@pytest.mark.parametrize(
    ("lengths", "rising"),
    [([1.2, 1.4, 1.5, 1.55], True), ([1.2, 1.4, 1.5, 1.505], False), ([1.2, 1.6, 1.4, 1.5], False), ([1.5], None)],
)
def test_whether_the_curve_was_still_rising(lengths, rising, tmp_path):
    lines = [{"tokens": 100 * i, "loss": 2, "validation/acceptance_length": x} for i, x in enumerate(lengths, 1)]
    path = tiny.write_jsonl(tmp_path / "metrics.jsonl", [{"tokens": 1, "loss": 3}, *lines])
    path.write_text(path.read_text() + '{"tokens": 9')
    curve = read_curve(path)
    assert curve.still_rising == rising
    assert len(curve.loss) == len(lengths) + 1
    assert [point.value for point in curve.acceptance_length] == lengths
