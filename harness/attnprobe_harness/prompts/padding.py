"""Short sentences of known length, which close the gap between a sentence end and an exact token count."""

from collections import defaultdict
from collections.abc import Collection
from random import Random

from attnprobe_harness.fillers.prose import WORDS, fill_word_placeholders
from attnprobe_harness.prompts.tokenizer import Tokenizer

FORMS = [
    "The <building> was <quality>.",
    "The <side> <land> was <quality>.",
    "The <people> went home.",
    "The <people> waited by the <building>.",
    "There were <animals> near the <land>.",
    "A few <plants> grew beside the <quality> <building>.",
    "The price of <goods> <changed>.",
    "It was <season>.",
    "Then came <weather>.",
    "The <building> was <mended> in <season>.",
    "The <record> says little about the <people> of the <side> <land>.",
]
# For gaps too small for a sentence. Some tokenizers spend two tokens on a word that opens a paragraph.
FRAGMENTS = [
    *("Time passed.", "Night fell.", "Work continued.", "Days passed.", "Life went on.", "It was late."),
    *("Later.", "Again.", "Today.", "Still.", "Then.", "Now.", "So.", "Later", "Then", "Now", "So", "A", "I"),
]
POOL_DRAWS = 1500


class Padding:
    def __init__(self, tokenizer: Tokenizer) -> None:
        random = Random(0)
        sentences = dict.fromkeys(
            fill_word_placeholders(random.choice(FORMS), WORDS, random) for _ in range(POOL_DRAWS)
        )
        lead = "It was so."
        lead_tokens = len(tokenizer.encode(lead).ids)
        self._by_length: dict[int, list[str]] = defaultdict(list)
        for sentence in (*sentences, *FRAGMENTS):
            self._by_length[len(tokenizer.encode(f"{lead} {sentence}").ids) - lead_tokens].append(sentence)
        # The smallest gap for which there is a choice of real sentences.
        self.comfortable = min(length for length, found in self._by_length.items() if len(found) >= 20)

    def sentences(self, tokens: int, random: Random, used: Collection[str]) -> list[str]:
        """Distinct sentences outside `used`, of `tokens` in all or as near below it as there are."""
        chosen: list[str] = []
        while tokens > 0:
            free = {
                length: options
                for length, found in self._by_length.items()
                if length <= tokens and (options := [s for s in found if s not in used and s not in chosen])
            }
            if not free:
                break
            leaves_room = [size for size in free if self.comfortable <= size <= tokens - self.comfortable]
            length = tokens if tokens in free else random.choice(leaves_room or [max(free)])
            chosen.append(random.choice(free[length]))
            tokens -= length
        return chosen


_PADDINGS: dict[str, Padding] = {}


def padding_for(tokenizer: Tokenizer) -> Padding:
    """Measuring the pool takes longer than building a short sweep's prompts."""
    if tokenizer.fingerprint not in _PADDINGS:
        _PADDINGS[tokenizer.fingerprint] = Padding(tokenizer)
    return _PADDINGS[tokenizer.fingerprint]
