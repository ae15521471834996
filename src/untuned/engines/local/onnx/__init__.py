"""Runs Llama-like models on the CPU with ONNX Runtime, without torch."""
