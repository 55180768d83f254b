"""Ends a text, which comes in pieces, before the first of some strings."""

from collections.abc import Sequence


class StopFilter:
    def __init__(self, stop: str | Sequence[str] | None) -> None:
        self._stops = [stop] if isinstance(stop, str) else list(stop or ())
        self.held = ""
        """What could still turn out to begin a stop string. It belongs to the text if nothing follows."""
        self.stopped = False

    def release(self, piece: str) -> str:
        """The text that is now known to come before any stop string."""
        if not self._stops:
            return piece
        text = self.held + piece
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped, self.held = True, ""
            return text[: min(found)]
        starts = range(max(0, len(text) - max(map(len, self._stops))), len(text))
        cut = next((at for at in starts if any(stop.startswith(text[at:]) for stop in self._stops)), len(text))
        self.held = text[cut:]
        return text[:cut]
