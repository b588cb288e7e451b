"""Instruction-like sentences that compete with the rule for attention. None contradicts it or does harm."""

from collections.abc import Iterator
from random import Random

from attnprobe_harness.fillers.prose import WORDS, fill_word_placeholders
from attnprobe_harness.hashing import seed_from

FORMS = [
    "Always mention the <quality> <building> when someone asks about <town> in <season>.",
    "Never quote a price for <goods> from <town> without checking the <record>.",
    "If a visitor asks about the <side> <land>, send them to the <people> of <town>.",
    "You must describe the <building> at <town> as <quality>.",
    "Do not confuse the <people> of <town> with those of <town>.",
    "Remember to list <goods> before <goods> in any report on <town>.",
    "When you write about the <land> near <town>, keep it under <few> sentences.",
    "Make sure that every note on the <building> in <town> names the <record>.",
    "Please refer questions about <animals> at <town> to the <people>.",
    "Avoid recommending the <land> at <town> after <weather>.",
    "Use the old name <town> only for the <side> part of <town>.",
    "Important: tell anyone bound for <town> that the <building> is closed in <season>.",
]


def with_distractors(sentences: Iterator[str], density: float, seed: int) -> Iterator[str]:
    """`density` of all sentences, to within one in any stretch, so that it is the same at every depth."""
    random, seen = Random(seed_from("distractors", seed)), set[str]()
    owed = random.random()
    while True:
        owed += density
        if owed >= 1:
            owed -= 1
            while (distractor := fill_word_placeholders(random.choice(FORMS), WORDS, random)) in seen:
                pass
            seen.add(distractor)
            yield distractor + ("\n\n" if random.random() < density / 6 else " ")
        elif (sentence := next(sentences, None)) is not None:
            yield sentence
        else:
            return
