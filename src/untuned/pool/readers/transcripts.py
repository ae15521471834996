"""Splits a conversation that was saved as one text, with markers between its turns."""

import re

# For each layout, what opens the user's turn and the assistant's, and what only closes one.
# Layouts are kept apart so that an answer which mentions another's markers stays whole.
_LAYOUTS = [
    (r"(?:<s>\s*)?\[INST\]", r"\[/INST\]", r"</s>"),
    (r"### ?(?:Human|User):", r"### ?Assistant:", r"</s>|<\|endoftext\|>"),
    (r"### Instruction:", r"### Response:", r"</s>|<\|endoftext\|>"),
    (r"<\|im_start\|>user\n", r"<\|im_start\|>assistant\n", r"<\|im_end\|>"),
    (r"<\|user\|>", r"<\|assistant\|>", r"</s>|<\|end\|>|<\|endoftext\|>"),
    (r"<start_of_turn>user\n", r"<start_of_turn>model\n", r"<end_of_turn>"),
    (
        r"<\|start_header_id\|>user<\|end_header_id\|>",
        r"<\|start_header_id\|>assistant<\|end_header_id\|>",
        r"<\|eot_id\|>",
    ),
    (r"<human>:", r"<bot>:", r"<\|endoftext\|>"),
    (r"(?:\A\n?|\n\n)Human:", r"\n\nAssistant:", r"</s>"),
    (r"(?m:^)(?:User|Human):|(?<!\S)USER:", r"\s(?:ASSISTANT|Assistant):", r"</s>"),
]
_COMPILED = [[re.compile(marker) for marker in layout] for layout in _LAYOUTS]


def first_exchange(text: str) -> tuple[str, str | None] | None:
    """The first question and what answers it; None if the text has no known markers."""
    openings = [(found, layout) for layout in _COMPILED if (found := layout[0].search(text))]
    if not openings:
        return None
    opening, (user, assistant, closing) = min(
        openings, key=lambda pair: (not pair[1][1].search(text), pair[0].start())
    )
    question, *rest = assistant.split(text[opening.end() :], maxsplit=1)
    if question.lstrip().startswith("<<SYS>>"):
        question = question.split("<</SYS>>", 1)[-1]
    if "Instruction" in opening[0]:
        question = "\n\n".join(part.strip() for part in question.split("### Input:", 1))
    question = closing.split(question, maxsplit=1)[0]
    if not rest:
        return question, None
    return question, closing.split(user.split(rest[0], maxsplit=1)[0], maxsplit=1)[0]
