"""Which store to use. Keys are not among the settings: they stay in a block, or in the environment."""

import os
import re
from pathlib import Path
from typing import Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, field_validator, model_validator

from greenroom.errors import BadInputError
from greenroom.formats.schema import UserInput
from greenroom.system.home import home

_S3_ONLY = ("bucket", "endpoint_url", "region", "credentials", "bucket_block")
_BLOCK_TYPES = ("aws-credentials", "minio-credentials", "s3-bucket")
_TEMPLATE = re.compile(r"\{\{\s*prefect\.blocks\.([a-z0-9-]+)\.([a-z0-9-]+)\s*\}\}")


class StoreSettings(UserInput):
    type: Literal["folder", "s3"] = Field("folder", description="The kind of store.")
    path: str | None = Field(None, description="The store's folder. Empty: `store` under GREENROOM_HOME.")
    bucket: str | None = Field(None, description="The S3 bucket. It is created if it is missing.")
    prefix: str = Field("greenroom", description="The folder in the bucket that is Greenroom's alone.")
    endpoint_url: str | None = Field(None, description="An S3-compatible server. Empty: AWS.")
    region: str | None = Field(None, pattern=r"^[\w-]+$", description="Empty: AWS_REGION, or the profile's.")
    credentials: str | None = Field(
        None,
        description="An AWS Credentials block's name, or minio-credentials/NAME. "
        "Empty: the AWS_* variables, a profile or workload identity.",
    )
    bucket_block: str | None = Field(
        None, description="An S3 Bucket block's name, in place of bucket and credentials."
    )
    transfers: int = Field(16, ge=1, le=128, description="Parts in flight at once, each 16 MiB of memory.")
    cache_gb: float = Field(100, ge=0, le=1e9, description="The most to keep of what no submission holds.")

    @property
    def location(self) -> str:
        """Equal for settings that may mean the same objects, however they reach them."""
        return f"s3://{self.bucket}/{self.prefix}" if self.type == "s3" else str(self.path)

    def resolved(self) -> Self:
        """The same, with what this process's environment says of the place filled in."""
        if self.type == "folder":
            return self.model_copy(update={"path": str(home() / expanded(self.path or "store"))})
        endpoint_url = self.endpoint_url or _variable("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")
        region = self.region or _variable("AWS_REGION", "AWS_DEFAULT_REGION")
        return self.model_copy(update={"endpoint_url": endpoint_url, "region": region})

    @field_validator("path", *_S3_ONLY, mode="before")
    @classmethod
    def _blank_is_unset(cls, value: Any) -> Any:
        return (value.strip() or None) if isinstance(value, str) else value

    @field_validator("bucket")
    @classmethod
    def _check_bucket(cls, typed: str | None) -> str | None:
        name = typed and typed.removeprefix("s3://").rstrip("/")
        if name is None or re.fullmatch(r"[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]", name):
            return name
        raise ValueError(
            f"{typed!r:.80} is not a bucket's name: 3 to 63 of a-z, 0-9, `.` and `-`. A folder goes in `prefix`."
        )

    @field_validator("prefix")
    @classmethod
    def _check_prefix(cls, typed: str) -> str:
        prefix = typed.strip().strip("/")
        if all(re.fullmatch(r"\w[\w.=-]*", part, re.ASCII) for part in prefix.split("/")):
            return prefix
        raise ValueError(
            f"{typed!r:.80} cannot be used. Name a folder that is Greenroom's alone, such as team/greenroom."
        )

    @field_validator("endpoint_url")
    @classmethod
    def _check_endpoint(cls, typed: str | None) -> str | None:
        if typed is None:
            return None
        if "@" in typed:
            raise ValueError("must not hold keys. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY instead.")
        url = urlsplit(typed)
        if url.scheme not in ("http", "https") or not url.hostname or url.port == 0 or url.query:
            raise ValueError(
                f"{typed!r:.80} should read like https://s3.example.com or http://127.0.0.1:8333."
            )
        return typed.rstrip("/")

    @field_validator("credentials", mode="before")
    @classmethod
    def _check_credentials(cls, typed: Any) -> str | None:
        return "/".join(_block(str(typed).strip(), _BLOCK_TYPES)) if typed else None

    @field_validator("bucket_block")
    @classmethod
    def _check_bucket_block(cls, typed: str | None) -> str | None:
        return typed and _block(typed, ("s3-bucket",))[1]

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.type == "folder" and (stray := [name for name in _S3_ONLY if getattr(self, name)]):
            raise ValueError(f"{stray[0]} is for S3. Add `type: s3`, or leave it out.")
        if self.type == "s3" and self.path:
            raise ValueError("path is for `type: folder`. A folder in a bucket goes in `prefix`.")
        if self.type == "s3" and not (self.bucket or self.bucket_block):
            raise ValueError("`type: s3` needs a bucket, or a bucket_block.")
        if self.bucket_block and (self.bucket or self.credentials):
            raise ValueError("bucket_block brings the bucket and its credentials. Leave those two out.")
        return self

    @classmethod
    def _hint(cls, name: str) -> str:
        if re.search("key|secret|password|token", name):
            return "Keys go in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or in a block that `credentials` names."
        return super()._hint(name)


def expanded(path: str) -> Path:
    try:
        return Path(path).expanduser()
    except RuntimeError:
        raise BadInputError(
            f"{path} begins with the home of a user who is not known here. Write it in full."
        ) from None


def _block(typed: str, types: tuple[str, ...]) -> tuple[str, str]:
    """A block's type and name, from NAME, TYPE/NAME or Prefect's template."""
    template = _TEMPLATE.fullmatch(typed)
    kind, _, name = ("/".join(template.groups()) if template else typed).rpartition("/")
    if kind not in ("", *types) or not re.fullmatch(r"[a-z0-9-]+", name):
        # What was typed may be a key, so it is not repeated.
        raise ValueError(f"should name a Prefect block, as NAME or TYPE/NAME. The types: {', '.join(types)}.")
    return kind or types[0], name


def _variable(*names: str) -> str | None:
    return next(filter(None, map(os.environ.get, names)), None)
