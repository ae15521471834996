"""Ends a reply at a stop. Stops match on text, as one string has many tokenizations."""

from collections.abc import Iterable


class Stopper:
    """Passes on a reply's text up to its first stop, without outer whitespace.

    The result does not depend on how the text is cut into pieces.
    """

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._first_letters = frozenset(stop[0] for stop in self._stops)
        self._held = ""
        self._started = False
        self.stopped = False

    def add(self, text: str) -> str:
        """The text that is now safe to show."""
        if self.stopped:
            return ""
        self._held += text
        if self._first_letters.isdisjoint(self._held):
            return self._release(len(self._held))
        if (start := self._first_stop()) is not None:
            self.stopped = True
            return self._release(start)
        return self._release(self._possible_stop())

    def flush(self) -> str:
        """At the end of a reply, what was held back for a stop that never came."""
        return "" if self.stopped else self._release(len(self._held))

    def _first_stop(self) -> int | None:
        # A stop such as "\n" must not match the space between the prompt and the reply.
        lead = 0 if self._started else len(self._held) - len(self._held.lstrip())
        matches = []
        for stop in self._stops:
            start = self._held.find(stop, max(0, lead - len(stop) + 1))
            if start >= 0:
                matches.append((start + len(stop), start))
        return min(matches)[1] if matches else None

    def _possible_stop(self) -> int:
        longest = max(map(len, self._stops), default=0)
        for start in range(max(0, len(self._held) - longest + 1), len(self._held)):
            rest = self._held[start:]
            if any(stop.startswith(rest) for stop in self._stops):
                return start
        return len(self._held)

    def _release(self, end: int) -> str:
        text = self._held[:end].rstrip()
        self._held = self._held[len(text) :]
        if text and not self._started:
            self._started = True
            return text.lstrip()
        return text
