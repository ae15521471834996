"""Tiny random models of real architectures, and the logits that transformers gives for them."""

import random

import torch
from transformers import AutoConfig, AutoModelForCausalLM

VOCABULARY = 160
CONTEXT = 1024
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": CONTEXT,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def tiny_model(kind="llama", **changes):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SHAPE | changes))
    # As initialised, biases are zero, norms are one and attention is flat, which hides mistakes.
    for weight in model.requires_grad_(False).parameters():
        weight += 0.2 * torch.randn_like(weight)
    return model.eval()


def random_ids(count, seed=0):
    return random.Random(seed).choices(range(3, VOCABULARY), k=count)


def plain_logits(model, ids):
    """For every position, from one pass with no cache."""
    with torch.inference_mode():
        return model(torch.tensor([ids]), use_cache=False).logits[0].numpy()
