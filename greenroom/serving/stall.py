"""Noticing an engine that is stuck, while the routes around it still answer."""

import time

from greenroom.serving.metrics import Metrics

# Longer than a model takes to wake and to read a prompt.
STALL_SECONDS = 600


class StallWatch:
    """It counts only time with prompts in the engine, and goes on counting when their senders give up."""

    def __init__(self, metrics: Metrics) -> None:
        self._read = metrics.registry.get_sample_value
        self._tokens: float | None = None
        self._busy_at: float | None = None
        self._seconds = 0.0

    def is_stalled(self) -> bool:
        tokens, now = self._read("greenroom_generated_tokens_total"), time.monotonic()
        is_busy = bool(self._read("greenroom_queue_depth") or self._read("greenroom_running"))
        if tokens != self._tokens:
            self._seconds = 0
        elif is_busy and self._busy_at is not None:
            self._seconds += now - self._busy_at
        self._tokens, self._busy_at = tokens, now if is_busy else None
        return self._seconds > STALL_SECONDS
