"""Scripts with random edits, which must be read or refused and never crash the reader."""

import random

from rlvram.protocols.errors import InputError

PIECES = [*"'\"`\\$(){}[]<>|&;#=\n ", "$((", "${", "<<", "if ", "for ", "fi ", "/0", "9" * 30]


def outcomes_of_damage(read, script, tries, most_edits):
    draw, outcomes = random.Random(4), set()
    for _ in range(tries):
        text = script
        for _ in range(draw.randint(1, most_edits)):
            at = draw.randrange(len(text))
            text = text[:at] + draw.choice(PIECES) + text[at + draw.choice((0, 0, 1, 9)) :]
        try:
            read(text)
            outcomes.add("read")
        except InputError:
            outcomes.add("refused")
    return outcomes
