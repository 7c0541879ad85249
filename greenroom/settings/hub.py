"""Settings for the Hugging Face Hub. The token is not among them: it stays in its block or in HF_TOKEN."""

import re

from pydantic import Field, field_validator

from greenroom.formats.schema import UserInput


class HubSettings(UserInput):
    internal_authors: tuple[str, ...] = Field(
        (), description="Developers whose submissions count as internal."
    )
    mirror_namespace: str | None = Field(
        None,
        description="A user or organization that gets a private copy of each commit. Its repos never trigger a run.",
    )
    mirror_deadline: float = Field(600, gt=0, description="Seconds for one attempt at mirroring.")
    preflight_deadline: float = Field(120, gt=0, description="Seconds for one attempt at preflight.")

    @field_validator("internal_authors")
    @classmethod
    def _split_at_commas(cls, typed: tuple[str, ...]) -> tuple[str, ...]:
        """`a, b` without brackets is one value to YAML."""
        return tuple(name.strip() for each in typed for name in re.split("[,;]", each) if name.strip())

    @field_validator("mirror_namespace")
    @classmethod
    def _check_namespace(cls, typed: str | None) -> str | None:
        name = (typed or "").strip().removeprefix("https://huggingface.co/").strip("/")
        if name and not re.fullmatch(r"\w[\w.-]*", name, re.ASCII):
            raise ValueError(
                f"should be a user or an organization alone, such as our-mirrors, not {typed!r:.80}."
            )
        return name or None

    def is_mirror(self, repo: str) -> bool:
        return repo.partition("/")[0].lower() == (self.mirror_namespace or "").lower()
