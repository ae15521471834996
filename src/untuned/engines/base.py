"""What every engine offers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from untuned.engines.job import Job


class Engine(ABC):
    """Continues prompts, many at once. Any thread may call it."""

    context: int
    """Tokens that a prompt and its reply may hold together."""

    @abstractmethod
    def submit(self, job: Job) -> None:
        """Start the job and return at once. Jobs past the engine's concurrency wait in order."""

    @abstractmethod
    def logprobs(self, ids: Sequence[int], start: int) -> list[float]:
        """The log-probability of each of `ids[start:]`, or an `EngineError` if not on offer."""

    @abstractmethod
    def describe(self) -> dict[str, str | None]:
        """`engine`, `precision` and `weights` (a fingerprint), each None where unknown."""

    @abstractmethod
    def close(self) -> None:
        """Fail the unfinished jobs and free threads, connections and memory."""
