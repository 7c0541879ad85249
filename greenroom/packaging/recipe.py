"""A recipe: everything that decides an artifact's bytes, and the store keys that follow from it."""

from collections.abc import Iterable

from greenroom.digests import key_of
from greenroom.hub.pin import AnySource
from greenroom.preflight.files import ModelFiles
from greenroom.quantization.profiles import QUANTIZER_VERSION, Profile
from greenroom.schema import Value


class Recipe(Value):
    source: AnySource
    files: ModelFiles
    profile: Profile
    estimated_bytes: int

    @property
    def source_bytes(self) -> int:
        return sum(self.source.files[name].bytes for name in self.files.all)

    @property
    def unhashed(self) -> list[str]:
        """Files whose content is not known yet. The keys below need there to be none."""
        return [name for name in self.files.all if self.source.files[name].sha256 is None]

    @property
    def weights_key(self) -> str:
        """By content alone, so a folder is cached too, and a new chat template quantizes nothing."""
        return key_of(self._digests(self.files.shards + self.files.layout), self.profile, QUANTIZER_VERSION)

    @property
    def artifact_key(self) -> str:
        return key_of(self.weights_key, self._digests(self.files.companions))

    def with_digests(self, sha256: dict[str, str]) -> "Recipe":
        return self.model_copy(update={"source": self.source.with_digests(sha256)})

    def _digests(self, names: Iterable[str]) -> dict[str, str | None]:
        assert not self.unhashed, self.unhashed
        return {name: self.source.files[name].sha256 for name in names}
