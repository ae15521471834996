"""Generate answers to a set of questions, then judge, score and compare them."""
