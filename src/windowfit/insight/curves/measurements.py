"""The data of a curve. The field names are the keys of the result file, which contains no prompt, reply or URL."""

from decimal import Decimal
from typing import Annotated, Literal

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field

FILE_FORMAT_VERSION = 1
"""Increment it when an older windowfit would misread the file. A new optional field does not require that."""
QUALITY_MEASURES = ("evidence", "accuracy", "citations")
"""The fields of `Point` that are proportions from 0 to 1."""

type FailureReason = Literal["refused", "evidence_cut", "evidence_absent", "wrong_answer"]
FAILURE_DESCRIPTIONS: dict[FailureReason, str] = {
    "refused": "did not fit",
    "evidence_cut": "evidence cut",
    "evidence_absent": "evidence not in the input",
    "wrong_answer": "wrong answer",
}

_NonNegativeFloat = Annotated[float, Field(ge=0)]


class _FrozenModel(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)


class Interval(_FrozenModel):
    """A measured value, with its 95% confidence interval."""

    value: _NonNegativeFloat
    low: _NonNegativeFloat
    high: _NonNegativeFloat


class FailureGroup(_FrozenModel):
    """The cases that failed at one budget for one reason."""

    reason: FailureReason
    count: int = Field(ge=1)
    cases: list[str]
    """Their locations in the file of cases, such as `line 5`. A large run lists fewer than `count`."""


class Point(_FrozenModel):
    """The results at one budget. Tokens and cost are means over the cases that fit. None is unmeasured or unknown."""

    budget: int = Field(ge=0)
    input_tokens: _NonNegativeFloat
    section_tokens: _NonNegativeFloat
    cost: Decimal | None
    refused: int = 0
    """The number of cases that did not fit. They count as failures."""
    evidence: Interval | None = None
    accuracy: Interval | None = None
    citations: Interval | None = None
    p95_latency: Interval | None = None
    """In seconds."""
    failures: list[FailureGroup] | None = None
    """None in a run that version 0.1.0 saved."""


class CurveData(_FrozenModel):
    """The fields of a `Curve`."""

    format: int = FILE_FORMAT_VERSION
    name: str
    created: AwareDatetime
    section: str
    model: str | None
    cases: int
    digest: str
    """A hash of the questions, evidence and answers. Only runs with the same digest are comparable."""
    quality: Literal["evidence", "accuracy"]
    """The measure on which the recommendation is based."""
    floor: float | None
    """The minimum quality that the recommended budget must reach."""
    points: list[Point] = Field(min_length=1)
    recommended: int | None
    reason: str
    notes: list[str] = []
    currency: str | None = None
    """The currency of each point's `cost`, or None if it is unknown."""
    cases_file: str | None = None
    """The name of the file that the locations in `failures` refer to."""
