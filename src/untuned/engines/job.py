"""One request as an engine sees it: where it writes text, and learns when to stop."""

import time
from collections.abc import Callable

from untuned.engines.stopping import Stopper
from untuned.records import FinishReason, Prompt, Reply, Sampling, Seconds, Usage


class Piece(str):
    """A bit of reply text that knows which of the `n` samples it belongs to."""

    sample: int

    def __new__(cls, text: str, sample: int = 0) -> "Piece":
        piece = super().__new__(cls, text)
        piece.sample = sample
        return piece


Event = Piece | list[Reply] | BaseException


class Job:
    """Collects the samples of one prompt. An engine ends it with `done` or `fail`."""

    def __init__(
        self, prompt: Prompt, sampling: Sampling, emit: Callable[[Event], None], spent: float = 0
    ) -> None:
        self.prompt = prompt
        self.sampling = sampling
        self.cached_tokens: int | None = None
        self.tokens = [0] * sampling.n
        """Tokens written for each sample. An engine may correct it from a server's count."""
        self.cancelled = False
        self.on_cancel: Callable[[], object] = lambda: None
        """An engine that cannot poll `cancelled` sets this; any thread may call it."""
        self._emit = emit
        self._stoppers = [Stopper(prompt.stops) for _ in range(sampling.n)]
        self._pieces: list[list[str]] = [[] for _ in range(sampling.n)]
        self._reasons: dict[int, FinishReason] = {}
        self._asked = time.perf_counter() - spent
        self._first_token: float | None = None

    def write(self, sample: int, text: str, tokens: int = 1) -> bool:
        """Add decoded text. True means the sample is over: generate no more of it."""
        if self._first_token is None:
            self._first_token = time.perf_counter() - self._asked
        if sample not in self._reasons:
            self.tokens[sample] += tokens
            stopper = self._stoppers[sample]
            self._show(sample, stopper.add(text))
            if stopper.stopped:
                self._reasons[sample] = "stop"
        return sample in self._reasons

    def finish(self, sample: int, reason: FinishReason) -> None:
        """End a sample at end-of-sequence or the token limit, unless a stop ended it first."""
        if sample not in self._reasons:
            self._show(sample, self._stoppers[sample].flush())
            self._reasons[sample] = reason

    @property
    def all_finished(self) -> bool:
        return len(self._reasons) == self.sampling.n

    def done(self) -> None:
        """Hand over the replies. Every sample must be over."""
        total = time.perf_counter() - self._asked
        seconds = Seconds(total if self._first_token is None else self._first_token, total)
        usage = Usage(self.prompt.tokens, self.cached_tokens)
        self._emit(
            [
                Reply("".join(text), self._reasons[i], self.tokens[i], self.prompt, usage, seconds)
                for i, text in enumerate(self._pieces)
            ]
        )

    def fail(self, error: BaseException) -> None:
        self._emit(error)

    def cancel(self) -> None:
        self.cancelled = True
        self.on_cancel()

    def _show(self, sample: int, text: str) -> None:
        if text:
            self._pieces[sample].append(text)
            self._emit(Piece(text, sample))
