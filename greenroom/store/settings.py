"""Which store to use."""

from typing import Literal

from pydantic import Field

from greenroom.schema import Typed


class StoreSettings(Typed):
    type: Literal["folder"] = Field("folder", description="The kind of store.")
    path: str | None = Field(None, description="The store's folder. Empty: `store` under GREENROOM_HOME.")
