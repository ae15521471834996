"""Engines continue a prompt: a `Prompt` goes in, and a stream of text comes out."""
