"""What `check` reports."""

from typing import Literal

from pydantic import BaseModel


class Finding(BaseModel, frozen=True):
    """One thing that is wrong or doubtful in a checkpoint, with what to do about it."""

    severity: Literal["error", "warning"]
    topic: str
    problem: str
    cure: str

    def __str__(self) -> str:
        return f"{self.problem} {self.cure}"


def error(topic: str, problem: str, cure: str) -> Finding:
    """Return a finding for which an engine would refuse the drafter or draft wrongly. `problem` gets its full stop."""
    return Finding(severity="error", topic=topic, problem=f"{problem}.", cure=cure)


def warning(topic: str, problem: str, cure: str) -> Finding:
    """Return a finding that may be harmless. `problem` gets its full stop."""
    return Finding(severity="warning", topic=topic, problem=f"{problem}.", cure=cure)
