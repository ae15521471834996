"""Mean KL divergence of the ONNX engine's logits from transformers' in fp32, on a real prompt.

python bench/fidelity.py [--model NAME] [--precision int8 int4]
"""

import argparse

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from untuned import Assistant
from untuned.engines.local.onnx.runner import OnnxRunner
from untuned.engines.local.sampler import log_softmax
from untuned.hub import Checkpoint
from untuned.settings import Settings


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--precision", nargs="+", default=["int8", "int4"])
    parser.add_argument("--tokens", type=int, default=512)
    args = parser.parse_args()

    with Assistant(args.model, method="paper") as assistant:
        ids, tokenizer = (
            assistant.prompt("How do tides work?").ids[: args.tokens],
            assistant.tokenizer,
        )
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    with torch.inference_mode():
        exact = log_softmax(model(torch.tensor([ids])).logits[0].numpy())
    for precision in args.precision:
        runner = OnnxRunner(Checkpoint.open(args.model), Settings(precision=precision), tokenizer)
        runner.reserve(1, len(ids))
        ours = log_softmax(runner.prefill(0, ids, 0, len(ids)))
        divergence = (np.exp(exact) * (exact - ours)).sum(axis=-1).mean()
        agreeing = (exact.argmax(axis=-1) == ours.argmax(axis=-1)).mean()
        print(f"{args.model} {precision}: mean KL {divergence:.4f}, same top token {agreeing:.1%}")


if __name__ == "__main__":
    main()
