"""Ending a stream of text at a stop string."""

from collections.abc import Sequence


class StopScanner:
    """Passes text on, holding back only what may yet turn out to be the start of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.stopped = False

    def feed(self, text: str, *, last: bool = False, may_stop: bool = True) -> str:
        """Without `may_stop`, a stop string can begin in `text`, but one that ends in it is passed on."""
        seen = len(self._held)
        text, self._held = self._held + text, ""
        found = (text.find(stop, max(0, seen - len(stop) + 1)) for stop in self._stops)
        if may_stop and (starts := [start for start in found if start >= 0]):
            self.stopped = True
            return text[: min(starts)]
        if last:
            return text
        cut = next((i for i in range(len(text)) if self._may_become_a_stop(text[i:])), len(text))
        self._held = text[cut:]
        return text[:cut]

    def _may_become_a_stop(self, text: str) -> bool:
        return any(stop.startswith(text) and stop != text for stop in self._stops)
