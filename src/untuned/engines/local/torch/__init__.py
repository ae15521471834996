"""Runs any transformers checkpoint, on GPUs or the CPU. Needs the `torch` extra."""
