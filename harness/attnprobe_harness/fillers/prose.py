"""Generates filler to make prompts long: plain statements about invented places, with no commands or borrowed text.

The word lists and the sentence templates are hashed into stored ids, so neither they nor their keys may change.
"""

import re
from collections.abc import Iterator
from random import Random

from attnprobe_harness.fillers.base import FillerSource
from attnprobe_harness.hashing import digest

_PLACEHOLDER = re.compile(r"<(\w+)>")


def _comma_separated(text: str) -> list[str]:
    return [option.strip() for option in text.split(",")]


# In a template, <name> stands for a random one of WORDS[name], and <home> for the paragraph's own town.
WORDS = {
    "onset": _comma_separated(
        "Al, Ash, Bar, Bel, Bram, Cal, Cor, Dar, Dun, El, Fal, Fen, Gar, Glen, Hal, Har, Hol, Kel, Kir, Lan, "
        "Lind, Mar, Mel, Nor, Oak, Or, Pen, Ram, Ros, Sal, Sel, Tam, Thorn, Tor, Ul, Val, Wen, West, Wick, Yar"
    ),
    "ending": _comma_separated(
        "bridge, brook, bury, by, combe, dale, den, field, ford, gate, ham, haven, holm, hurst, ley, mere, "
        "mouth, stead, ton, wick"
    ),
    "town": ["<onset><ending>"],
    "people": _comma_separated(
        "surveyors, bakers, ferry crews, weavers, shepherds, carpenters, schoolteachers, beekeepers, potters, "
        "market traders, engineers, gardeners, printers, masons, fishing families, students, archivists, "
        "millers, boat builders, farmers, musicians, foresters, glassmakers, innkeepers"
    ),
    "building": _comma_separated(
        "library, granary, town hall, boathouse, observatory, mill, railway station, schoolhouse, lighthouse, "
        "museum, covered market, brewery, theatre, warehouse, clock tower, bathhouse, foundry, greenhouse, "
        "post office, pumping station"
    ),
    "land": _comma_separated(
        "ridge, estuary, marsh, valley, plateau, orchard, quarry, meadow, harbour, canal, moor, beech wood, "
        "reservoir, headland, river bank, vineyard, lagoon, heath"
    ),
    "goods": _comma_separated(
        "barley, wool, slate, timber, cheese, linen, salt, apples, copper, paper, honey, rope, pottery, oats, "
        "leather, cider, charcoal, glass, flour, dried fish"
    ),
    "material": _comma_separated(
        "sandstone, red brick, oak, granite, limestone, cast iron, pine, flint, clay tile"
    ),
    "animals": _comma_separated(
        "herons, otters, swifts, deer, curlews, foxes, wild geese, hares, trout, owls, seals, lapwings, bats"
    ),
    "plants": _comma_separated(
        "willows, ferns, poppies, reeds, birches, thistles, bluebells, alders, brambles, elms"
    ),
    "quality": _comma_separated(
        "narrow, quiet, crowded, draughty, handsome, modest, weathered, spacious, damp, sunlit, remote, "
        "sheltered, plain, busy"
    ),
    "weather": _comma_separated(
        "heavy rain, thick fog, an early frost, strong wind, a long drought, deep snow, hail"
    ),
    "season": _comma_separated(
        "spring, summer, autumn, winter, late spring, early autumn, midsummer, late winter"
    ),
    "side": _comma_separated("northern, southern, eastern, western, upper, lower, far, near"),
    "few": _comma_separated("two, three, four, five, six, seven, eight, nine, ten, twelve, fifteen, twenty"),
    "many": _comma_separated(
        "thirty, forty, fifty, sixty, seventy, eighty, ninety, two hundred, several hundred"
    ),
    "period": _comma_separated("days, weeks, months, years, seasons"),
    "changed": _comma_separated(
        "rose, fell, doubled, recovered, levelled off, declined slowly, grew steadily"
    ),
    "mended": _comma_separated(
        "repaired, enlarged, repainted, rebuilt, surveyed, reopened, restored, cleared"
    ),
    "record": _comma_separated(
        "parish ledger, harbour log, county survey, local newspaper, estate map, tax roll"
    ),
    "when": _comma_separated(
        "In <season>, After <weather>, <Few> <period> later, In most years, For a time, During one <season>, "
        "By the following <season>, In earlier decades, More recently, Before the railway came"
    ),
}
WORDS["Few"] = [word.capitalize() for word in WORDS["few"]]

OPENERS = [
    "<home> lies on the <side> edge of a <quality> <land>, about <few> miles from <town>.",
    "The history of <home> is bound up with its <building> and with the trade in <goods>.",
    "Travellers who reach <home> from <town> first see the <material> walls of the <building>.",
    "For <many> years <home> was known mainly for its <people> and their <goods>.",
    "Little was written about <home> until <people> from <town> settled by the <land>.",
    "<home> grew up where the road from <town> meets the <side> <land>.",
]
SENTENCES = [
    "<when>, the <people> of <home> <mended> the <quality> <building> beside the <land>.",
    "The <building> is built of <material>, and its <side> wall looks out over the <land>.",
    "According to the <record>, the price of <goods> <changed> for <few> <period> after <weather>.",
    "<when>, <animals> gathered among the <plants> on the <side> side of the <land>.",
    "Most of the <goods> went by cart to <town>, where <people> traded it for <goods>.",
    "A <quality> path runs from the <building> to the <land>, past a line of <plants>.",
    "<when>, about <many> <people> worked in the <quality> streets behind the <building>.",
    "The <record> of <town> mentions <weather> that kept the <people> at home for <few> days.",
    "Although the <building> was <quality>, the <people> met there throughout the <season>.",
    "Numbers of <animals> <changed> once <plants> had spread across the <side> <land>.",
    "It took the <people> <few> <period> to bring enough <material> from <town>.",
    "Older residents remember when the <building> smelled of <goods> and <animals> came close to it in <season>.",
    "<when>, a fair was held near the <land>, and <people> came from as far as <town>.",
    "The <side> part of <home> has <few> <quality> lanes and a <building> faced with <material>.",
    "Because of <weather>, the <building> at <town> was not <mended> until <season>.",
    "A painting in the <building> shows <people> unloading <goods> at the <land>.",
    "<when>, demand for <goods> <changed>, which surprised the <people> of <town>.",
    "From the top of the <building>, the <land> and the roofs of <town> are visible in <season>.",
    "Some <people> preferred <material> to <material>, since it stood up better to <weather>.",
    "The <quality> <land> between <home> and <town> is home to <animals> and <animals>.",
    "Nobody is sure why the <people> moved their store of <goods> to the <side> <building>.",
    "<when>, the bridge to <town> was <mended> with money raised from the sale of <goods>.",
    "Children from <town> used to count the <animals> on their way past the <quality> <building>.",
    "The soil of the <side> <land> suits <plants>, though it dries out in <season>.",
]


class Prose(FillerSource):
    """The default filler, which is generated from the seed and so is in no training set."""

    fingerprint = digest((WORDS, OPENERS, SENTENCES))
    unlimited = True

    def documents(self, seed: int, start: float = 0) -> Iterator[str]:
        return prose_paragraphs(seed)


def prose_paragraphs(seed: int) -> Iterator[str]:
    """Yield endless paragraphs, each about one town. No sentence comes twice."""
    random = Random(seed)
    seen: set[str] = set()
    while True:
        words = {**WORDS, "home": [fill_word_placeholders("<town>", WORDS, random)]}
        templates = [random.choice(OPENERS), *random.sample(SENTENCES, random.randint(3, 7))]
        sentences = [fill_word_placeholders(template, words, random) for template in templates]
        new_sentences = [sentence for sentence in sentences if sentence not in seen]
        seen.update(new_sentences)
        if new_sentences:
            yield " ".join(new_sentences)


def fill_word_placeholders(template: str, words: dict[str, list[str]], random: Random) -> str:
    """Replace each <name> with a random one of `words[name]`, which may hold placeholders of its own."""

    def choose_word(placeholder: re.Match[str]) -> str:
        return fill_word_placeholders(random.choice(words[placeholder[1]]), words, random)

    return _PLACEHOLDER.sub(choose_word, template)
