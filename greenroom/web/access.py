"""Tokens, and the browser sessions that they open. One kind of token chats and votes, and the other also manages."""

import hashlib
import hmac
import ipaddress
import os
import secrets
import time
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Self

from greenroom.errors import BadInputError
from greenroom.storage.registry import tables
from greenroom.storage.registry.platform import read_value, write_value
from greenroom.storage.registry.registry import Registry

CHAT_VARIABLE = "GREENROOM_CHAT_TOKEN"
MANAGE_VARIABLE = "GREENROOM_MANAGE_TOKEN"
SESSION_COOKIE = "greenroom_session"
SESSION_SECONDS = 14 * 24 * 3600

_SHORTEST_TOKEN = 16
_HOW = "Make one with: openssl rand -hex 24"
_ENDED = "signed-out:"


class Role(IntEnum):
    NONE = 0
    CHAT = 1
    MANAGE = 2


@dataclass(frozen=True)
class Tokens:
    roles: dict[str, Role] = field(default_factory=dict, repr=False)

    @classmethod
    def for_address(cls, address: str) -> Self:
        """From the environment. Each variable may hold several, between commas, so that one can be replaced."""
        chat, manage = _tokens_in(CHAT_VARIABLE), _tokens_in(MANAGE_VARIABLE)
        if not (chat and manage) and not ipaddress.ip_address(address).is_loopback:
            raise BadInputError(
                f"Other machines can reach {address}. Set {CHAT_VARIABLE} and {MANAGE_VARIABLE}, or serve on "
                f"127.0.0.1. {_HOW}"
            )
        if chat & manage:
            raise BadInputError(f"{CHAT_VARIABLE} and {MANAGE_VARIABLE} must differ. {_HOW}")
        return cls(dict.fromkeys(chat, Role.CHAT) | dict.fromkeys(manage, Role.MANAGE))

    @property
    def are_needed(self) -> bool:
        return bool(self.roles)

    def role_of_token(self, given: str) -> Role:
        return max((role for token, role in self.roles.items() if _same(token, given)), default=Role.NONE)

    def role_of_session(self, session: str) -> Role:
        expiry, _, rest = session.partition(".")
        if not (expiry.isdecimal() and len(expiry) < 20 and int(expiry) > time.time()):
            return Role.NONE
        claim = f"{expiry}.{rest.partition('.')[0]}"
        signed = (role for token, role in self.roles.items() if _same(_session(token, claim), session))
        return max(signed, default=Role.NONE)


def new_session(token: str) -> str:
    """For a browser's cookie. Any replica can check it, and it ends when its token is withdrawn."""
    return _session(token, f"{int(time.time()) + SESSION_SECONDS}.{secrets.token_hex(16)}")


def end_session(registry: Registry, session: str) -> None:
    names = tables.platform.c.name
    with registry.database.writing() as connection:
        # A name goes on with the session's expiry, after which it need not be remembered.
        expired = names.startswith(_ENDED) & (names < f"{_ENDED}{int(time.time())}")
        connection.execute(tables.platform.delete().where(expired))
        write_value(connection, _ended_key(session), True)


def has_session_ended(registry: Registry, session: str) -> bool:
    return bool(read_value(registry, _ended_key(session)))


def _session(token: str, claim: str) -> str:
    return f"{claim}.{hmac.new(token.encode(), claim.encode(errors='replace'), hashlib.sha256).hexdigest()}"


def _same(known: str, given: str) -> bool:
    return hmac.compare_digest(known.encode(), given.encode(errors="replace"))


def _tokens_in(variable: str) -> set[str]:
    tokens = {token.strip() for token in os.environ.get(variable, "").split(",")} - {""}
    if any(len(token) < _SHORTEST_TOKEN or not token.isascii() for token in tokens):
        raise BadInputError(
            f"{variable} needs {_SHORTEST_TOKEN} or more ASCII characters for each token. {_HOW}"
        )
    return tokens


def _ended_key(session: str) -> str:
    """Without the signature."""
    return _ENDED + session.rpartition(".")[0]
