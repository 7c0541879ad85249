"""A tiny tokenizer cuts our chats into 40,000 tokens, far more than a tiny model's tests need."""

import pytest

from greenroom.quantization import chats


@pytest.fixture(scope="module")
def short_texts():
    calibration, damage = chats.calibration_chats()[:2], chats.damage_chats()[:3]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chats, "calibration_chats", lambda: calibration)
        patch.setattr(chats, "damage_chats", lambda: damage)
        yield
