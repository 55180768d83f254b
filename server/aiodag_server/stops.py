"""Ends a text, which comes in pieces, before the first of some strings."""

import bisect
from collections.abc import Sequence


class StopFilter:
    def __init__(self, stop: str | Sequence[str] | None) -> None:
        self._stops = sorted(filter(None, [stop] if isinstance(stop, str) else stop or ()))
        self.held = ""
        """This text could still turn out to begin a stop string. It belongs to the text if nothing follows."""
        self.stopped = False
        self.rest = ""
        """This text came from the start of the stop string on."""

    def release(self, piece: str) -> str:
        """Return the text that is now known to come before any stop string."""
        if not self._stops:
            return piece
        text = self.held + piece
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped, self.held, self.rest = True, "", text[min(found) :]
            return text[: min(found)]
        starts = range(max(0, len(text) - max(map(len, self._stops))), len(text))
        cut = next((at for at in starts if self._begins_a_stop(text[at:])), len(text))
        self.held = text[cut:]
        return text[:cut]

    def _begins_a_stop(self, text: str) -> bool:
        at = bisect.bisect_left(self._stops, text)
        return at < len(self._stops) and self._stops[at].startswith(text)
