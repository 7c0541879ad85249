"""The platform's settings: a section for each block. A submission keeps a copy, and holds no secret."""

from pydantic import Field

from greenroom.formats.schema import UserInput
from greenroom.settings.arena import ArenaSettings
from greenroom.settings.evaluation import EvaluationPolicy
from greenroom.settings.hub import HubSettings
from greenroom.settings.store import StoreSettings
from greenroom.settings.target import TargetSettings


class Settings(UserInput):
    hub: HubSettings = Field(default_factory=HubSettings)
    store: StoreSettings = Field(default_factory=StoreSettings)
    target: TargetSettings = Field(default_factory=TargetSettings)
    evaluation: EvaluationPolicy = Field(default_factory=EvaluationPolicy)
    arena: ArenaSettings = Field(default_factory=ArenaSettings)

    def resolved(self) -> "Settings":
        """The same, with nothing left that depends on GREENROOM_HOME or the environment."""
        return self.model_copy(update={"store": self.store.resolved()})
