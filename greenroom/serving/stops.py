"""Ending a stream of text at a stop string."""

from collections.abc import Sequence


class StopScanner:
    """Passes text on, holding back only what may yet turn out to be the start of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.stopped = False

    def feed(self, text: str, *, last: bool = False) -> str:
        text, self._held = self._held + text, ""
        if starts := [start for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(starts)]
        if last:
            return text
        undecided = (i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self._stops))
        cut = next(undecided, len(text))
        self._held = text[cut:]
        return text[:cut]
