"""The text that makes a prompt long: a stream of unrelated sentences (filler), distractors among them, and padding.

Distractors are harmless instructions that compete with the rule under test. Padding is short sentences that bring a
prompt to an exact token count.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterator
from random import Random

from attnprobe_harness.errors import InputError
from attnprobe_harness.fillers.base import FillerSource, sentence_starts
from attnprobe_harness.fillers.prose import WORDS, fill_word_placeholders
from attnprobe_harness.hashing import seed_from
from attnprobe_harness.prompts.tokenizer import Tokenizer

BLOCK_CHARACTERS = 8000  # A stream is tokenized in blocks of about this size.

# No distractor contradicts a rule. Each <name> is replaced by a random one of WORDS[name].
DISTRACTOR_FORMS = [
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

PADDING_FORMS = [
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
# These fill gaps too small for a sentence. Some tokenizers spend two tokens on a word that opens a paragraph.
PADDING_FRAGMENTS = [
    "Time passed.", "Night fell.", "Work continued.", "Days passed.", "Life went on.", "It was late.",
    "Later.", "Again.", "Today.", "Still.", "Then.", "Now.", "So.", "Later", "Then", "Now", "So", "A", "I",
]  # fmt: skip
PADDING_DRAWS = 1500  # This many sentences are drawn for the pool, before duplicates are dropped.
AMPLE_CHOICE = 20  # A gap is easy to pad if the pool has this many sentences of its length.


class FillerStream:
    """The filler for one seed, as a sequence of sentences with known token counts.

    It is tokenized only as far as it is used, and in fixed blocks, so building a longer prompt never changes a
    shorter one. The `start` and `stop` that its methods take are indices of sentences.
    """

    def __init__(
        self, source: FillerSource, seed: int, tokenizer: Tokenizer, density: float = 0, start: float = 0
    ) -> None:
        """`density` is the share of distractors, and `start` is how far into the source to begin, from 0 to 1."""
        self._source_name = source.name
        self._tokenizer = tokenizer
        sentences = self._split_into_sentences(source.documents(seed, start))
        self._unread = with_distractors(sentences, density, seed)
        self._sentences: list[str] = []
        self._tokens_before = [0]  # This is a running total, with one more entry than there are sentences.

    def tokens(self, start: int, stop: int) -> int:
        """Return how many tokens those sentences take."""
        return self._tokens_before[stop] - self._tokens_before[start]

    def text(self, start: int, stop: int) -> str:
        """Return those sentences, each with the white space that follows it."""
        return "".join(self._sentences[start:stop])

    def require(self, tokens: int) -> None:
        """Raise InputError if the whole filler has fewer tokens than this."""
        if not self._read_up_to(tokens):
            raise InputError(
                f"The filler ({self._source_name}) has {self._tokens_before[-1]:,} tokens, and the longest "
                f"prompt needs {tokens:,}, since no text is repeated. Add documents, use filler: prose, "
                "or shorten lengths."
            )

    def stop_within(self, start: int, tokens: int) -> int:
        """Return the `stop` that takes as many whole sentences from `start` as fit in `tokens`."""
        limit = self._tokens_before[start] + tokens
        self._read_up_to(limit)
        return max(bisect_right(self._tokens_before, limit) - 1, start)

    def abridged(self, start: int, stop: int) -> tuple[str, int]:
        """Return the text of those sentences with its middle left out, and the number of tokens left out."""
        if stop - start > 8:
            # The sentence after the cut must follow the same white space as it did before.
            ending_at_cut = self._sentences[start + 1][-2:]
            for resume in range(stop - 3, start + 2, -1):
                if self._sentences[resume - 1][-2:] == ending_at_cut:
                    kept = self.text(start, start + 2) + self.text(resume, stop)
                    return kept, self.tokens(start + 2, resume)
        return self.text(start, stop), 0

    def _split_into_sentences(self, documents: Iterator[str]) -> Iterator[str]:
        for document in documents:
            text = self._tokenizer.escape_special_tokens(document)
            starts = list(sentence_starts(text, f"The filler ({self._source_name})"))
            text += "\n\n"
            stops = [*starts[1:], len(text)]
            yield from (text[start:stop] for start, stop in zip(starts, stops, strict=True))

    def _read_up_to(self, tokens: int) -> bool:
        """Tokenize blocks until that many tokens are known. Return False if the filler ends first."""
        while self._tokens_before[-1] < tokens:
            if not self._read_block():
                return False
        return True

    def _read_block(self) -> bool:
        """Tokenize the next block of sentences. Return False if none is left."""
        previous = self._sentences[-1] if self._sentences else ""
        block: list[str] = []
        offsets = [len(previous)]
        for sentence in self._unread:
            block.append(sentence)
            offsets.append(offsets[-1] + len(sentence))
            if offsets[-1] > BLOCK_CHARACTERS:
                break
        if not block:
            return False
        # With a sentence before it and a word after it, the block's edges are tokenized as they are in a prompt.
        encoding = self._tokenizer.encode("".join([previous, *block, "The"]))
        base = self._tokens_before[-1] - encoding.token_at(offsets[0])
        self._tokens_before += [base + encoding.token_at(offset) for offset in offsets[1:]]
        self._sentences += block
        return True


def with_distractors(sentences: Iterator[str], density: float, seed: int) -> Iterator[str]:
    """Yield the sentences with distinct distractors among them, which make up `density` of all that is yielded.

    The share is right to within one sentence in any stretch, so that it is the same at every depth.
    """
    random = Random(seed_from("distractors", seed))
    used: set[str] = set()
    pending = random.random()  # A distractor is yielded whenever this reaches 1.
    while True:
        pending += density
        if pending >= 1:
            pending -= 1
            distractor = _new_distractor(random, used)
            used.add(distractor)
            ends_paragraph = random.random() < density / 6
            yield distractor + ("\n\n" if ends_paragraph else " ")
        elif (sentence := next(sentences, None)) is not None:
            yield sentence
        else:
            return


def _new_distractor(random: Random, used: Collection[str]) -> str:
    while True:
        distractor = fill_word_placeholders(random.choice(DISTRACTOR_FORMS), WORDS, random)
        if distractor not in used:
            return distractor


class PaddingPool:
    """Short sentences of known length, which close the gap between a sentence's end and an exact token count."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        random = Random(0)
        drawn = (
            fill_word_placeholders(random.choice(PADDING_FORMS), WORDS, random) for _ in range(PADDING_DRAWS)
        )
        lead = "It was so."  # Each sentence is measured after another one, as it will stand in a prompt.
        lead_tokens = len(tokenizer.encode(lead).ids)
        self._by_length: dict[int, list[str]] = defaultdict(list)
        for sentence in (*dict.fromkeys(drawn), *PADDING_FRAGMENTS):
            length = len(tokenizer.encode(f"{lead} {sentence}").ids) - lead_tokens
            self._by_length[length].append(sentence)
        # This is the smallest gap, in tokens, for which there is a choice of real sentences.
        self.min_easy_gap = min(
            length for length, sentences in self._by_length.items() if len(sentences) >= AMPLE_CHOICE
        )

    def sentences(self, tokens: int, random: Random, used: Collection[str]) -> list[str]:
        """Return distinct sentences outside `used` that take `tokens` in all, or as near below that as possible."""
        chosen: list[str] = []
        while tokens > 0:
            options = self._options_by_length(tokens, excluded={*used, *chosen})
            if not options:
                break
            if tokens in options:
                length = tokens
            else:
                easy_gap = self.min_easy_gap
                leaving_an_easy_gap = [size for size in options if easy_gap <= size <= tokens - easy_gap]
                length = random.choice(leaving_an_easy_gap or [max(options)])
            chosen.append(random.choice(options[length]))
            tokens -= length
        return chosen

    def _options_by_length(self, max_tokens: int, excluded: Collection[str]) -> dict[int, list[str]]:
        """Return the sentences of up to `max_tokens` that are not excluded, for each length that has any."""
        options = {
            length: [sentence for sentence in sentences if sentence not in excluded]
            for length, sentences in self._by_length.items()
            if length <= max_tokens
        }
        return {length: sentences for length, sentences in options.items() if sentences}


_PADDING_POOLS: dict[str, PaddingPool] = {}


def padding_for(tokenizer: Tokenizer) -> PaddingPool:
    """Return the tokenizer's pool. It is cached, since measuring it takes longer than a short sweep's prompts."""
    if tokenizer.fingerprint not in _PADDING_POOLS:
        _PADDING_POOLS[tokenizer.fingerprint] = PaddingPool(tokenizer)
    return _PADDING_POOLS[tokenizer.fingerprint]
