"""Sets the pauses between tries to bring an actor or a graph back."""

TRIES_BEFORE_OUTAGE = 5
"""Once this many tries in a row have failed, requests fail instead of waiting. The tries go on."""

_FIRST_SECONDS = 0.25
_LONGEST_SECONDS = 10.0


def pause_after(failures: int) -> float:
    return min(_FIRST_SECONDS * 2.0 ** min(failures - 1, 10), _LONGEST_SECONDS)
