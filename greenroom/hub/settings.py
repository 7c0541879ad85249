"""Settings for the Hugging Face Hub. The token is not among them: it stays in its block or in HF_TOKEN."""

from pydantic import Field

from greenroom.schema import Typed


class HubSettings(Typed):
    internal_authors: tuple[str, ...] = Field(
        (), description="Developers whose submissions count as internal."
    )
    mirror_namespace: str | None = Field(
        None,
        pattern=r"^([A-Za-z0-9][\w.-]*)?$",
        description="A user or organization that gets a private copy of each commit. Its repos never trigger a run.",
    )
    mirror_deadline: float = Field(600, gt=0, description="Seconds for one attempt at mirroring.")
    preflight_deadline: float = Field(120, gt=0, description="Seconds for one attempt at preflight.")

    def is_mirror(self, repo: str) -> bool:
        return repo.partition("/")[0].lower() == (self.mirror_namespace or "").lower()
