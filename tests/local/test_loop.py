"""The local loop over a fake runner, whose next token depends on every token in its row."""

import threading
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from untuned.engines.job import Job
from untuned.engines.local.engine import LocalEngine
from untuned.engines.local.runner import Runner
from untuned.engines.local.sampler import Sampler
from untuned.engines.stream import Stream
from untuned.errors import EngineError
from untuned.records import Prompt, Sampling

LETTERS = "abcdefgh"
BREAKS_THE_RUNNER = [7, 7]


def logits_after(ids):
    return np.random.default_rng(zlib.crc32(bytes(ids))).normal(size=8).astype(np.float32)


class Letters:
    """A tokenizer with one token for each letter."""

    def __init__(self):
        self.backend = self

    def get_vocab_size(self):
        return len(LETTERS)

    def decode(self, ids):
        return "".join(LETTERS[i] for i in ids)


class FakeRunner(Runner):
    name, precision, weights, chunk = "fake", "exact", "0", 6

    def __init__(self, rows=20, room=10_000):
        self.rows, self.room = rows, room
        self.kv, self.prefilled, self.batches = {}, [], []
        self.gate = threading.Event()
        self.gate.set()

    def reserve(self, rows, tokens):
        assert rows == 1 or (rows <= self.rows and rows * tokens <= self.room)
        self.kv = {row: self.kv.get(row, [])[:tokens] for row in range(rows)}
        self.tokens = tokens

    def prefill(self, row, ids, start, keep):
        self.gate.wait()
        if start == 0 and list(ids) == BREAKS_THE_RUNNER:
            raise MemoryError("no room")
        self.prefilled.append(len(ids))
        held = self._write(row, ids, start)
        return np.array([logits_after(held[: len(held) - i]) for i in reversed(range(keep))])

    def decode(self, ids, positions):
        self.batches.append(len(ids))
        pairs = enumerate(zip(ids, positions, strict=True))
        return np.array([logits_after(self._write(row, [id], at)) for row, (id, at) in pairs])

    def copy(self, source, target, start, end):
        assert len(self.kv[source]) >= end
        self._write(target, self.kv[source][start:end], start)

    def _write(self, row, ids, start):
        assert len(self.kv[row]) >= start and start + len(ids) <= self.tokens
        self.kv[row][start:] = ids
        return self.kv[row]


@pytest.fixture
def start():
    engines = []

    def make(runner, end_ids=()):
        engines.append(LocalEngine(runner, Letters(), frozenset(end_ids), 1000))
        return engines[-1]

    yield make
    for engine in engines:
        engine.close()


def stream(engine, ids, max_tokens=5, stops=(), **sampling):
    return Stream(engine, Prompt("", tuple(ids), max_tokens, stops), Sampling(**sampling))


def alone(ids, max_tokens, sampling, index=0):
    """What a sample must be, with no cache and no batch."""
    sampler, text = Sampler(sampling, index), list(ids)
    for _ in range(max_tokens):
        text.append(sampler.draw(logits_after(text)))
    return Letters().decode(text[len(ids) :])


def run_together(engine, runner, requests):
    runner.gate.clear()
    ended, results = threading.Semaphore(0), {}
    for number, (ids, max_tokens, sampling) in enumerate(requests):

        def emit(event, number=number):
            if not isinstance(event, str):
                results[number] = event
                ended.release()

        engine.submit(Job(Prompt("", tuple(ids), max_tokens), sampling, emit))
    runner.gate.set()
    assert all(ended.acquire(timeout=60) for _ in requests)
    return [results[number] for number in range(len(requests))]


requests = st.tuples(
    st.lists(st.integers(0, 1), min_size=1, max_size=16),
    st.integers(1, 8),
    st.builds(Sampling, seed=st.integers(0, 2), n=st.integers(1, 3)),
)


@settings(max_examples=150)
@given(st.lists(st.lists(requests, max_size=5), max_size=4), st.integers(1, 7), st.integers(5, 150))
def test_any_mix_of_requests_gives_what_each_would_alone(waves, rows, room):
    runner = FakeRunner(rows, room)
    engine = LocalEngine(runner, Letters(), frozenset(), 1000)
    try:
        for wave in waves:
            results = run_together(engine, runner, wave)
            for (ids, limit, sampling), replies in zip(wave, results, strict=True):
                wanted = [alone(ids, limit, sampling, i) for i in range(sampling.n)]
                assert [reply.text for reply in replies] == wanted
    finally:
        engine.close()


def test_samples_share_one_prefill_and_decode_together(start):
    runner = FakeRunner()
    stream(start(runner), [1] * 20, n=5).collect()
    assert sum(runner.prefilled) == 20
    assert runner.batches == [5] * 4


def test_requests_join_a_running_batch(start):
    runner = FakeRunner()
    run_together(start(runner), runner, [([i] * 4, 3 + i, Sampling()) for i in range(3)])
    assert runner.batches == [3, 3, 2, 1]


def test_side_requests_leave_a_chats_cache(start):
    engine, head = start(FakeRunner()), [0] * 10
    chat = [*head, 1, 2, 3]
    chat += [LETTERS.index(letter) for letter in stream(engine, chat).collect()[0].text]
    for side in (4, 5, 6):
        assert stream(engine, [*head, side, side]).collect()[0].usage.cached_tokens == 10
    assert stream(engine, [*chat, 1, 1]).collect()[0].usage.cached_tokens == len(chat) - 1


def test_a_seeded_request_reuses_no_decoded_token(start):
    engine = start(FakeRunner())
    said = [LETTERS.index(letter) for letter in stream(engine, [1] * 8).collect()[0].text]
    assert stream(engine, [1] * 8 + said + [2], seed=0).collect()[0].usage.cached_tokens == 8


def test_decoding_ends_at_the_stop_or_the_end_token(start):
    text = alone([1, 2], 40, Sampling(seed=0))
    runner = FakeRunner()
    (reply,) = stream(start(runner), [1, 2], 40, (text[6:10],), seed=0).collect()
    assert (reply.text, reply.finish_reason, reply.tokens) == (text[:6], "stop", 10)
    assert len(runner.batches) == 9

    engine = start(FakeRunner(), end_ids=[LETTERS.index(text[5])])
    (reply,) = stream(engine, [1, 2], 40, seed=0).collect()
    assert (reply.text, reply.finish_reason) == (text.split(text[5])[0], "stop")


def test_leaving_a_stream_frees_its_row(start):
    runner = FakeRunner(rows=1, room=10**9)
    engine = start(runner)
    next(iter(stream(engine, [1, 2], max_tokens=10**8)))
    assert stream(engine, [3, 4]).collect()[0].finish_reason == "length"


def test_a_failure_ends_the_request_and_not_the_engine(start):
    engine = start(FakeRunner())
    with pytest.raises(EngineError, match="no room"):
        stream(engine, BREAKS_THE_RUNNER).collect()
    assert stream(engine, [1, 2], seed=1).collect()[0].text == alone([1, 2], 5, Sampling(seed=1))


def test_closing_the_engine_fails_what_is_unfinished(start):
    engine = start(FakeRunner())
    pieces = iter(stream(engine, [1, 2], max_tokens=10**8))
    next(pieces)
    engine.close()
    with pytest.raises(EngineError, match="closed"):
        list(pieces)


@given(st.lists(st.integers(0, 6), min_size=2, max_size=20), st.data())
def test_logprobs_are_those_of_each_next_token(ids, data):
    first = data.draw(st.integers(1, len(ids) - 1))
    engine = LocalEngine(FakeRunner(), Letters(), frozenset(), 1000)
    scores = [logits_after(ids[:i]) for i in range(len(ids))]
    wanted = [scores[i][ids[i]] - np.logaddexp.reduce(scores[i]) for i in range(first, len(ids))]
    for _ in ("cold", "warm"):
        assert engine.logprobs(ids, first) == pytest.approx(wanted, abs=1e-5)
    engine.close()


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ({"temperature": 1}, [0.1, 0.6, 0.3]),
        ({"temperature": 0.5}, [1 / 46, 36 / 46, 9 / 46]),
        ({"temperature": 1, "top_p": 0.8}, [0, 2 / 3, 1 / 3]),
        ({"temperature": 0}, [0, 1, 0]),
        ({"top_p": 0}, [0, 1, 0]),
    ],
)
def test_sampler_draws_in_proportion(options, shares):
    sampler, tokens = Sampler(Sampling(seed=0, **options), 0), [3, 600, 1099]
    logits = np.full(1100, -np.inf, np.float32)
    logits[tokens] = np.log([0.1, 0.6, 0.3])
    drawn = np.bincount([sampler.draw(logits) for _ in range(4000)], minlength=1100)[tokens]
    assert drawn / 4000 == pytest.approx(shares, abs=0.02)
