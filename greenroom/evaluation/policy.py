"""How much to measure, with which judge, against which gates. The defaults suit a laptop."""

from typing import Literal

from pydantic import Field, PositiveInt

from greenroom.schema import Typed
from greenroom.submission.gates import Gates
from greenroom.waiting import Deadline

DEFAULT_JUDGE = "facebook/bart-large-mnli"


class EvaluationPolicy(Typed):
    stress_requests: int = Field(5, ge=1, description="Requests, one after another, in the stress check.")
    sweep_clients: tuple[PositiveInt, ...] = Field(
        (1, 2, 4), min_length=1, description="Concurrent clients at each level of the load sweep."
    )
    sweep_requests: int = Field(4, ge=1, description="Requests at each level; at least one for each client.")
    samples: int = Field(100, ge=1, description="The most replies that the family-friendly score asks for.")
    max_interval_width: float = Field(
        0.4, ge=0, le=1, description="Scoring stops once its gate is decided and its interval is this narrow."
    )
    score_clients: int = Field(4, ge=1, description="Concurrent requests while scoring.")
    judge: str = Field(DEFAULT_JUDGE, description="Hub id or folder of the model that judges replies.")
    gates: Gates = Field(default_factory=Gates, description="For submissions that set none of their own.")
    request_timeout: float = Field(120, gt=0, description="Seconds after which a request counts as failed.")
    stress_deadline: float = Field(900, gt=0, description="Seconds for the whole stress check.")
    profile_deadline: float = Field(3600, gt=0, description="Seconds for the whole load sweep.")
    score_deadline: float = Field(7200, gt=0, description="Seconds for the whole score.")

    def start_deadline(self, stage: Literal["stress", "profile", "score"]) -> Deadline:
        key = f"{stage}_deadline"
        return Deadline(
            getattr(self, key), f"That is the whole stage's time: raise evaluation.{key}, or measure less."
        )
