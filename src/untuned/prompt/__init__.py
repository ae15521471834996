"""Builds the text a model continues. Pure: no files, no network, no model weights."""
