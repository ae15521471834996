"""One request and its stream: writes some of a job's samples, and checks that they are whole."""

from collections import defaultdict

from untuned.engines.job import Job
from untuned.engines.remote.client import Json
from untuned.engines.remote.dialect import Chunk, Dialect
from untuned.engines.remote.retry import ServerError, TransientError, retrying
from untuned.records import FinishReason

_REASONS: dict[str, FinishReason] = {
    "stop": "stop",
    "eos": "stop",
    "eos_token": "stop",
    "stop_sequence": "stop",
    "length": "length",
}
_LONGEST_TOKEN = 1024


class Exchange:
    """Asks the server for `samples` of the job."""

    def __init__(self, dialect: Dialect, job: Job, samples: range) -> None:
        self._dialect = dialect
        self._server = dialect.client.name
        self._job = job
        self._samples = samples
        self._pieces: defaultdict[int, list[str]] = defaultdict(list)
        self._counts: dict[int, int] = {}
        self._over: set[int] = set()
        self._room = len(samples) * job.prompt.max_tokens * _LONGEST_TOKEN

    async def run(self) -> None:
        job = self._job
        try:
            # Once text is out, another try would repeat it or join two different answers.
            await retrying(self._attempt, repeatable=lambda: not (self._pieces or self._over))
        except ServerError as error:
            if not self._pieces:
                raise
            raise ServerError(f"{error} The answer is incomplete.", error.status) from error
        for sample in self._samples:
            # An event can hold several tokens, so events are not what is counted.
            job.tokens[sample] = self._counts.get(sample) or self._count(sample)

    async def _attempt(self) -> None:
        dialect, job = self._dialect, self._job
        body = dialect.body(job.prompt, job.sampling, self._samples)
        try:
            await dialect.client.stream(dialect.url, body, self._take)
        except TransientError:
            if not self._is_whole:
                raise
        if not self._is_whole:
            raise TransientError(f"{self._server} ended its stream early. {dialect.cut_advice}")

    @property
    def _is_whole(self) -> bool:
        return len(self._over) == len(self._samples)

    def _take(self, event: Json) -> bool:
        with self._dialect.client.expecting("a completion"):
            chunk = self._dialect.read(event)
            sample = self._samples[chunk.index]
        self._note_usage(sample, chunk)
        stopped_here = chunk.text != "" and self._write(sample, chunk.text)
        if chunk.finish_reason and sample not in self._over:
            self._finish(sample, str(chunk.finish_reason))
        # After the server's own ending come its counts. After ours, it would only write on.
        return stopped_here and self._is_whole and not chunk.finish_reason

    def _write(self, sample: int, text: str) -> bool:
        self._room -= len(text)
        if self._room < 0:
            raise ServerError(f"{self._server} ignores the limit on tokens. Check its settings.")
        if sample not in self._over:
            self._pieces[sample].append(text)
            if self._job.write(sample, text):
                self._over.add(sample)
        return sample in self._over

    def _finish(self, sample: int, reason: str) -> None:
        if reason not in _REASONS:
            raise ServerError(f"{self._server} gave up, for the reason {reason!r}. See its log.")
        self._job.finish(sample, _REASONS[reason])
        self._over.add(sample)

    def _note_usage(self, sample: int, chunk: Chunk) -> None:
        job, slack = self._job, self._dialect.count_slack
        if chunk.reply_tokens is not None:
            self._counts[sample] = chunk.reply_tokens
        # Later samples hit what the first one left, which says nothing about the question.
        if sample == 0 and chunk.cached_tokens is not None:
            job.cached_tokens = chunk.cached_tokens
        sent, read = job.prompt.tokens, chunk.prompt_tokens
        if read and slack is not None and read < int(sent * (1 - slack)):
            raise ServerError(
                f"{self._server} read only {read} of the prompt's {sent} tokens. "
                "Lower --context to what it holds, or start it with a longer context."
            )

    def _count(self, sample: int) -> int:
        text = "".join(self._pieces[sample])
        return min(len(self._dialect.tokenizer.encode_plain(text)), self._job.prompt.max_tokens)
