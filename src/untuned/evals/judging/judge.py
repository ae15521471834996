"""Has a chat model score pairs of answers, many at a time, into a file that can be resumed."""

import asyncio
import logging
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from untuned import progress
from untuned.engines.remote.address import Address
from untuned.engines.remote.chat import ChatClient
from untuned.errors import DataError, EngineError, InputError
from untuned.evals.answers import Answers
from untuned.evals.judging.pairs import Comparison, Pair, Verdict, join
from untuned.evals.judging.rubric import Template, read_verdict
from untuned.evals.judging.verdicts import (
    KIND,
    NOT_JUDGED,
    orders,
    our_verdicts,
    pair_id,
    pair_records,
    read_verdicts,
    verdict_record,
)
from untuned.journal import Entry, Journal, read_journal, refuse_changes
from untuned.settings import Settings

# A server may move and a file be renamed. The answers themselves are checked by their hashes.
_MAY_CHANGE = ("judge_url", "candidate", "baseline", "candidate_settings", "baseline_settings")
_ABOUT_ONE_REQUEST = (400, 413, 422)
_ABOUT_THE_SERVER = (None, 401, 403, 404)
_FAILURES_AT_START = 3
_FAILURES_IN_A_ROW = 30

log = logging.getLogger("untuned")


@dataclass(frozen=True, slots=True)
class Judge:
    """An OpenAI-compatible chat model, and how to ask it. Sampling is the paper's by default."""

    url: str
    model: str
    template: Template = field(default_factory=Template)
    both_orders: bool = True
    temperature: float = 0.2
    max_tokens: int = 500
    seed: int | None = None
    concurrency: int = 8
    key_variable: str | None = None

    def __post_init__(self) -> None:
        Address.parse(self.url)
        shared = ("model", "temperature", "max_tokens", "seed", "concurrency")
        Settings.of(**{name: getattr(self, name) for name in shared})

    def describe(self) -> Entry:
        return {
            "judge_url": Address.parse(self.url).api,
            "judge_model": self.model,
            "template": self.template.text,
            "system": self.template.system,
            "both_orders": self.both_orders,
            "temperature": self.temperature,
            "max_tokens": self.max_tokens,
            "seed": self.seed,
        }


@dataclass(frozen=True, slots=True)
class Call:
    """One pair in one order."""

    name: str
    pair: Pair
    candidate_first: bool


class Judging:
    """The pairs of two files, and the calls that `output` still lacks for them."""

    def __init__(
        self,
        candidate: Answers,
        baseline: Answers,
        judge: Judge,
        output: str | Path,
        *,
        samples: int | None = None,
        limit: int | None = None,
    ) -> None:
        for name, count in (("samples", samples), ("limit", limit)):
            if count is not None and count < 1:
                raise InputError(f"{name} must be at least 1, not {count}.")
        self.pairs = {pair_id(pair): pair for pair in join(candidate, baseline, samples, limit)}
        self.calls_made = 0
        self._judge, self._output = judge, output
        self._demos = {**baseline.demos, **candidate.demos}
        self._settings = judge.describe() | {
            "candidate": candidate.name,
            "baseline": baseline.name,
            "candidate_settings": dict(candidate.settings),
            "baseline_settings": dict(baseline.settings),
        }

    def preview(self) -> list[Call]:
        """State and return the calls that `run` would make, without making any."""
        path = Path(self._output)
        if path.is_file() and path.stat().st_size:
            saved, records = read_journal(path, KIND)
            if not _has_no_reply(records):
                refuse_changes(path, saved, self._settings, _MAY_CHANGE)
                return self._plan(our_verdicts(path, saved, records).pairs)
        return self._plan(())

    def run(self) -> Comparison:
        """Make the missing calls, and those that failed before. Returns the whole file."""
        # Made first, so that a missing key is refused before any file is.
        judge = self._judge
        client = ChatClient(
            judge.url, judge.model, concurrency=judge.concurrency, key_variable=judge.key_variable
        )
        with Journal(self._output, KIND, self._settings, _MAY_CHANGE, _has_no_reply) as journal:
            earlier = our_verdicts(self._output, self._settings, journal.records)
            calls = self._plan(earlier.pairs)
            listed = set(map(pair_id, earlier.pairs))
            new = {name: pair for name, pair in self.pairs.items() if name not in listed}
            demos = {name: demo for name, demo in self._demos.items() if name not in earlier.demos}
            # Listed before any is judged, so that a report can tell how much is missing.
            journal.extend(pair_records(new, demos))
            asyncio.run(self._ask_all(client, deque(calls), journal))
        return read_verdicts(self._output)

    def _plan(self, earlier: Sequence[Pair]) -> list[Call]:
        known = {pair_id(pair): pair.verdicts for pair in earlier}
        if strays := len(known.keys() - self.pairs.keys()):
            raise DataError(
                f"{self._output} holds {strays:,} pairs that are not among these answers. Use "
                "the same files, and no lower limits, to resume; or choose another output file."
            )
        both = self._judge.both_orders
        verdicts = {(name, v.candidate_first): v for name in known for v in known[name]}
        fresh, failed = [], []
        for name, pair in self.pairs.items():
            for first in orders(both):
                verdict = verdicts.get((name, first))
                if verdict is None or verdict.problem == NOT_JUDGED:
                    fresh.append(Call(name, pair, first))
                elif verdict.text is None:
                    failed.append(Call(name, pair, first))
        # Failed calls go last, so that ones which always fail cannot hold up the rest.
        calls = fresh + failed
        done = len(self.pairs) * len(orders(both)) - len(calls)
        log.info(
            f"{len(calls):,} calls to {self._judge.model}, for {len(self.pairs):,} pairs in "
            f"{'both orders' if both else 'one order'}"
            + (f"; {done:,} more are already done." if done else ".")
        )
        return calls

    async def _ask_all(self, client: ChatClient, calls: deque[Call], journal: Journal) -> None:
        health = _Health()

        async def work(advance: progress.Advance) -> None:
            while calls and not health.fatal:
                call = calls.popleft()
                try:
                    verdict = await self._ask(client, call)
                    health.succeeded()
                except EngineError as error:
                    verdict = Verdict(call.candidate_first, problem=str(error))
                    health.failed(error)
                journal.append(verdict_record(call.name, verdict))
                self.calls_made += 1
                advance(1)

        async with client:
            if calls:
                with progress.task("Judging", len(calls)) as advance:
                    await asyncio.gather(*(work(advance) for _ in range(self._judge.concurrency)))
        if calls:
            raise EngineError(
                f"The judge keeps failing, so {len(calls):,} calls were not made and their pairs "
                f"are unscored. {health.fatal} Then run the same command to resume."
            )

    async def _ask(self, client: ChatClient, call: Call) -> Verdict:
        judge = self._judge
        reply = await client.complete(
            judge.template.messages(call.pair, call.candidate_first),
            temperature=judge.temperature,
            max_tokens=judge.max_tokens,
            seed=judge.seed,
        )
        return read_verdict(reply.text, call.candidate_first, reply.finish_reason == "length")


class _Health:
    """Tells a judge that is down, or set up wrongly, from one that fails on a few pairs."""

    def __init__(self) -> None:
        self.fatal: EngineError | None = None
        self._has_replied = False
        self._streak = 0

    def succeeded(self) -> None:
        self.fatal, self._has_replied, self._streak = None, True, 0

    def failed(self, error: EngineError) -> None:
        status = getattr(error, "status", None)
        if status not in _ABOUT_ONE_REQUEST:
            self._streak += 1
            misconfigured = status in _ABOUT_THE_SERVER and not self._has_replied
            if self._streak >= (_FAILURES_AT_START if misconfigured else _FAILURES_IN_A_ROW):
                self.fatal = error


def _has_no_reply(records: Sequence[Entry]) -> bool:
    """Such a file, left by a mistyped model's name for one, must not block the corrected run."""
    return all(record.get("text") is None for record in records)
