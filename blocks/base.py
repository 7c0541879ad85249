"""What Greenroom's blocks have in common: each builds one section of the library's settings."""

from abc import abstractmethod
from typing import Self, TypeVar

import httpx
from prefect.blocks.core import Block
from prefect.client.orchestration import get_client
from prefect.client.schemas.objects import BlockDocument
from prefect.exceptions import ObjectNotFound
from pydantic import ConfigDict

from greenroom.errors import BadInputError, TransientError
from greenroom.schema import Typed, parse

S = TypeVar("S", bound=Typed)
B = TypeVar("B", bound=Block)

BLOCK_NAME = "default"

# A block takes its fields from the library's settings, but Prefect needs to write to it and add keys.
EDITABLE = ConfigDict(frozen=False, extra="allow", defer_build=False)


class SettingsBlock(Block):
    @classmethod
    def saved_or_default(cls) -> Self:
        try:
            return cls.load(BLOCK_NAME, _sync=True)  # type: ignore[call-arg,return-value]
        except RuntimeError as error:
            raise BadInputError(
                f"The block {cls.get_block_type_slug()}/{BLOCK_NAME} cannot be used. Correct it in Prefect's UI, "
                f"or save it again with `greenroom configure`. {error.__cause__ or error}"
            ) from error
        except ValueError as error:
            if not isinstance(error.__cause__, ObjectNotFound):
                raise
            return cls()

    @classmethod
    def saved_document(cls) -> BlockDocument | None:
        """Without loading the block, so that one which is not valid can still be read and replaced."""
        with get_client(sync_client=True) as client:
            try:
                return client.read_block_document_by_name(BLOCK_NAME, cls.get_block_type_slug())
            except ObjectNotFound:
                return None

    @abstractmethod
    def settings(self) -> Typed: ...

    def save_as_default(self) -> None:
        self.save(BLOCK_NAME, overwrite=True, _sync=True)  # type: ignore[call-arg]

    def _build(self, settings: type[S]) -> S:
        values = {name: getattr(self, name) for name in settings.model_fields}
        return parse(settings, values, f"The block {self.get_block_type_slug()}")


def named_block(kind: type[B], name: str, setting: str) -> B:
    """The block that a setting names."""
    try:
        return kind.load(name, _sync=True)  # type: ignore[call-arg,return-value]
    except httpx.HTTPError as error:
        raise TransientError(
            f"Could not read the block that {setting} names from Prefect: {error}"
        ) from error
    except (ValueError, RuntimeError) as error:
        is_absent = isinstance(error.__cause__, ObjectNotFound)
        trouble = "Prefect does not have. Create" if is_absent else "cannot be used. Correct"
        raise BadInputError(
            f"{setting} names the block {kind.get_block_type_slug()}/{name}, which {trouble} it in Prefect's UI."
        ) from None
