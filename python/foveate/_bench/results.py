"""What a suite offers to measure, and what comes of measuring it."""

from collections.abc import Callable
from dataclasses import dataclass, field

OURS = "ours"
"""Foveate's name among the contenders. All others are peers."""

_UNITS_PER_SECOND = {"ms": 1e3, "us": 1e6}


@dataclass(frozen=True)
class Limit:
    """A case's work, and the most of it that the machine was measured to do in a second."""

    work: float
    rate: float
    unit: str


@dataclass(frozen=True)
class Timings:
    """Seconds for each contender that ran, and a note for each that raised or was wrong."""

    seconds: dict[str, float] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)
    limit: Limit | None = None
    errors: dict[str, float] = field(default_factory=dict)  # relative, where a suite measures them


@dataclass(frozen=True)
class Case:
    """One row of the report. Nothing is allocated until `measure` is called.

    With `work`, the row shows work per second, and `unit` names that rate ("TFLOP/s", with `work`
    in TFLOP). Without, it shows a time in "us" or "ms". Cases of one group share a unit.
    """

    group: str
    name: str
    measure: Callable[[], Timings]
    unit: str = "us"
    work: float | None = None

    @property
    def title(self) -> str:
        return f"{self.group} {self.name}"


@dataclass(frozen=True)
class Row:
    case: Case
    timings: Timings

    @property
    def failed(self) -> bool:
        return OURS in self.timings.notes

    @property
    def lead(self) -> float | None:
        """The fastest peer's time over ours, counting only contenders whose results were right."""
        seconds, notes = self.timings.seconds, self.timings.notes
        right = {name: time for name, time in seconds.items() if name not in notes}
        ours = right.pop(OURS, None)
        return min(right.values()) / ours if ours and right else None

    @property
    def share(self) -> float | None:
        """Our rate as a fraction of the machine's limit, if that was measured."""
        limit = self.timings.limit
        if limit is None or self.failed:
            return None
        return limit.work / self.timings.seconds[OURS] / limit.rate

    @property
    def figures(self) -> dict[str, float]:
        """Each contender's result in the case's unit."""
        work, unit = self.case.work, self.case.unit
        return {
            name: work / time if work else time * _UNITS_PER_SECOND[unit]
            for name, time in self.timings.seconds.items()
        }


def describe_error(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def run_case(case: Case) -> Row:
    """Measures a case. One that breaks down is a failed row, so that the others still run."""
    try:
        return Row(case, case.measure())
    except Exception as error:
        return Row(case, Timings(notes={OURS: describe_error(error)}))
