"""Runs a model in this process: one loop over the ONNX Runtime and transformers runners."""
