"""A recipe: everything that decides an artifact's bytes and its damage, and the store keys that follow from it."""

from collections.abc import Iterable
from typing import Literal
from uuid import UUID

from pydantic import Field

from greenroom.formats.profiles import PROFILES, Profile
from greenroom.formats.schema import FrozenModel
from greenroom.models.intake.files import TOKENIZER_FILES, VOCABULARY_FILES
from greenroom.models.intake.source_model import SourceModel
from greenroom.quantization.chats import DamageText
from greenroom.settings import Settings
from greenroom.system.digests import key_of


class Recipe(SourceModel):
    profile: Profile
    estimated_bytes: int
    # Of the config that is stored, where it is not the source model's.
    config_key: str | None = None
    # Only the text's name, since a job's spec is no place for a team's conversations.
    damage_text: str = Field(default_factory=lambda: DamageText.built_in().name)
    # The damage must be known well enough to be held against this.
    damage_bound: float | None = None

    @property
    def unhashed(self) -> list[str]:
        """Files whose content is not known yet. The weights' and the artifact's keys need there to be none."""
        return [name for name, file in self.inputs.items() if file.sha256 is None]

    @property
    def work_key(self) -> str:
        """The same for two runs that would build the same, whichever digests each has learnt from the Hub."""
        version = PROFILES[self.profile].version
        return key_of([each.identity for each in self.source_files], self.profile, version)

    @property
    def weights_key(self) -> str:
        """By content alone, so a folder is cached too, and a new chat template quantizes nothing."""
        # Calibration reads tokens, so what the text is cut into decides the weights too.
        vocabulary = VOCABULARY_FILES if PROFILES[self.profile].calibrated else ()
        left_out = set(self.companions).difference(vocabulary)
        config = [self.config_key] if self.config_key else []
        version = PROFILES[self.profile].version
        return key_of(self._digests(self.inputs.keys() - left_out), self.profile, version, *config)

    @property
    def artifact_key(self) -> str:
        return key_of(self.weights_key, self._digests(self.companions))

    @property
    def damage_key(self) -> str:
        """Of the text, and of all that turns it into tokens, the chat template included."""
        return key_of(self.damage_text, self._digests(set(self.companions).intersection(TOKENIZER_FILES)))

    def _digests(self, names: Iterable[str]) -> dict[str, str | None]:
        assert not self.unhashed, self.unhashed
        inputs = self.inputs
        return {name: inputs[name].sha256 for name in names}


class JobSpec(FrozenModel):
    format_version: Literal[1] = 1
    # The submission's id. Everything that the job creates carries it.
    owner: str
    recipe: Recipe
    settings: Settings
    refresh: bool
    # The Prefect run, already created and linked to its parent, that the job carries out.
    flow_run_id: UUID
