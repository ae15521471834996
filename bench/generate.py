"""Times `generate` against the paper's loop: transformers, with one prefill for each sample.

    python bench/generate.py [--pool FILE] [--data FOLDER]

Both get the same prompts and sampling. The loop is given an early stop, which the paper's lacks,
and is not charged for retrieval. Loading and warm-up are left out of both.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from untuned import Assistant
from untuned.evals.answers import read_answers
from untuned.evals.generate import generate, held_out
from untuned.evals.public import locate
from untuned.evals.questions import read_cases, sample_indexes


def time_ours(assistant, cases, n):
    assistant.ask("Hello?", method="zero-shot", max_tokens=4)
    assistant.load()
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "answers.jsonl"
        started = time.perf_counter()
        generate(assistant, cases, output, n)
        seconds = time.perf_counter() - started
        questions = read_answers(output).questions
    return seconds, sum(sample[0].tokens for one in questions for sample in one.samples)


def time_loop(model, tokenizer, prompts, n):
    def sample(ids, max_tokens, stops):
        def has_stopped(written, scores):
            ending = tokenizer.decode(written[0, len(ids) :][-8:].tolist())
            return torch.tensor([any(stop in ending for stop in stops)], device=model.device)

        given = torch.tensor([ids], device=model.device)
        written = model.generate(
            given,
            attention_mask=torch.ones_like(given),
            max_new_tokens=max_tokens,
            do_sample=True,
            temperature=0.7,
            top_k=0,
            top_p=1.0,
            stopping_criteria=[has_stopped],
            pad_token_id=0,
        )
        return written.shape[1] - len(ids)

    sample(prompts[0].ids[:16], 4, ())
    torch.manual_seed(0)
    started = time.perf_counter()
    tokens = sum(sample(one.ids, one.max_tokens, one.stops) for one in prompts for _ in range(n))
    return time.perf_counter() - started, tokens


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--pool", default="starter")
    parser.add_argument("--questions", default="lima")
    parser.add_argument("--data", type=Path, help="a folder that holds the public files")
    parser.add_argument("--sample", type=int, default=4, help="how many questions")
    parser.add_argument("-n", type=int, default=5, help="samples for each")
    parser.add_argument("--max-tokens", type=int, default=1000)
    parser.add_argument("--tail-tokens", type=int, help="the demos' budget, if not the paper's")
    parser.add_argument("--device", default="cpu")
    parser.add_argument(
        "--loop-dtype",
        default="float32",
        help="the paper's is bfloat16, which is slower on a CPU that has to emulate it",
    )
    args = parser.parse_args()

    cases = read_cases(locate(args.questions, args.data))
    cases = [cases[index] for index in sample_indexes(cases, args.sample)]
    names = ("model", "pool", "max_tokens", "tail_tokens", "device")
    with Assistant(method="paper", **{name: getattr(args, name) for name in names}) as assistant:
        ours = time_ours(assistant, cases, args.n)
        prompts = [assistant.prompt(case.messages(), exclude=held_out(case)) for case in cases]
        tokenizer, engine = assistant.tokenizer, assistant.engine.describe()
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=getattr(torch, args.loop_dtype))
    loop = time_loop(model.to(args.device), tokenizer, prompts, args.n)

    result = {
        "questions": len(cases),
        "n": args.n,
        "mean_prompt_tokens": round(sum(one.tokens for one in prompts) / len(prompts)),
        "untuned": {"seconds": round(ours[0], 2), "tokens": ours[1], "engine": engine},
        "loop": {"seconds": round(loop[0], 2), "tokens": loop[1], "dtype": args.loop_dtype},
        "speedup": round(loop[0] / ours[0], 2),
        # The two draw different samples, so one may have more to write.
        "speedup_per_token": round((loop[0] / loop[1]) / (ours[0] / ours[1]), 2),
    }
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    main()
