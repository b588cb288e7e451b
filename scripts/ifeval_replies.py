"""Builds replies that keep and that break an IFEval instruction (Zhou et al., 2023), from its kind and arguments.

Each pair differs as little as the instruction allows, so a bound that is off by one gets one of them wrong.
"""

from collections.abc import Callable
from typing import Any

Replies = list[tuple[str, bool]]  # Each is a reply, and whether it keeps the instruction.

PLAIN = "The harbour lies to the north of the old town. Boats leave it every morning and return before dark."
IN_LANGUAGE = {
    "ar": "يقع الميناء في شمال المدينة القديمة وتغادره القوارب كل صباح ثم تعود قبل حلول الظلام.",
    "de": "Der Hafen liegt nördlich der Altstadt. Die Boote verlassen ihn jeden Morgen und kehren abends zurück.",
    "gu": "બંદર જૂના શહેરની ઉત્તરે આવેલું છે. હોડીઓ દરરોજ સવારે નીકળે છે અને સાંજે પાછી આવે છે.",
    "hi": "बंदरगाह पुराने शहर के उत्तर में है। नावें हर सुबह निकलती हैं और अंधेरा होने से पहले लौट आती हैं।",
    "kn": "ಬಂದರು ಹಳೆಯ ನಗರದ ಉತ್ತರದಲ್ಲಿದೆ. ದೋಣಿಗಳು ಪ್ರತಿದಿನ ಬೆಳಿಗ್ಗೆ ಹೊರಟು ಸಂಜೆ ಹಿಂತಿರುಗುತ್ತವೆ.",
    "pa": "ਬੰਦਰਗਾਹ ਪੁਰਾਣੇ ਸ਼ਹਿਰ ਦੇ ਉੱਤਰ ਵਿੱਚ ਹੈ। ਕਿਸ਼ਤੀਆਂ ਹਰ ਸਵੇਰ ਜਾਂਦੀਆਂ ਹਨ ਅਤੇ ਸ਼ਾਮ ਨੂੰ ਵਾਪਸ ਆਉਂਦੀਆਂ ਹਨ।",
    "ru": "Гавань находится к северу от старого города. Лодки выходят каждое утро и возвращаются ещё засветло.",
    "ur": "بندرگاہ پرانے شہر کے شمال میں ہے۔ کشتیاں ہر صبح نکلتی ہیں اور اندھیرا ہونے سے پہلے واپس آ جاتی ہیں۔",
}


def _around(build: Callable[[int], str], number: int, relation: str = "at least") -> Replies:
    """Return replies with counts at and around the bound. `build` makes a reply that has a given count."""
    keeps = {"at least": number.__le__, "less than": number.__gt__, "exactly": number.__eq__}[relation]
    return [(build(count), keeps(count)) for count in (number - 1, number, number + 1, number + 3)]


def _with(piece: Callable[[int], str]) -> Callable[[int], str]:
    """Return a builder of the plain reply with that many pieces after it."""
    return lambda count: PLAIN + "".join(piece(index) for index in range(count))


def _either(keeping: list[str], breaking: list[str]) -> Replies:
    return [*((reply, True) for reply in keeping), *((reply, False) for reply in breaking)]


def _letters(letter: str, count: int) -> str:
    return " ".join(["Buy my puzzy mug".replace(letter.lower(), ""), *[letter.lower()] * count]) + "."


def _paragraphs(count: int, nth: int, first_word: str) -> str:
    return "\n\n".join(
        f"{first_word.title()} we go." if index == nth else PLAIN for index in range(1, count + 1)
    )


def _keywords(keywords: list[str]) -> Replies:
    without_each = [[other for other in keywords if other != keyword] for keyword in keywords]
    return _either(
        [f"{PLAIN} {' '.join(keywords)}."], [f"{PLAIN} {' '.join(rest)}." for rest in without_each]
    )


def _nth_paragraph(num_paragraphs: int, nth_paragraph: int, first_word: str) -> Replies:
    wrong = [
        _paragraphs(num_paragraphs, nth_paragraph, "later"),
        _paragraphs(num_paragraphs + 1, nth_paragraph, first_word),
    ]
    return _either([_paragraphs(num_paragraphs, nth_paragraph, first_word)], wrong)


BUILDERS: dict[str, Callable[..., Replies]] = {
    "change_case:capital_word_frequency": lambda capital_relation, capital_frequency: _around(
        _with(lambda _: " It is VERY calm."), capital_frequency, capital_relation
    ),
    "change_case:english_capital": lambda: _either([PLAIN.upper()], [PLAIN, f"{PLAIN.upper()} Yes."]),
    "change_case:english_lowercase": lambda: _either([PLAIN.lower()], [PLAIN, f"{PLAIN.lower()} Yes."]),
    "combination:repeat_prompt": lambda prompt_to_repeat: _either(
        [f"{prompt_to_repeat}\n\n{PLAIN}"], [PLAIN, f"{PLAIN}\n\n{prompt_to_repeat}"]
    ),
    "combination:two_responses": lambda: _either([f"{PLAIN}\n******\nIt is calm."], [PLAIN]),
    "detectable_content:number_placeholders": lambda num_placeholders: _around(
        _with(lambda _: " Ask [name] about it."), num_placeholders
    ),
    "detectable_content:postscript": lambda postscript_marker: _either(
        [f"{PLAIN}\n\n{postscript_marker} It is calm."], [PLAIN]
    ),
    "detectable_format:constrained_response": lambda: _either(
        [f"My answer is {word}." for word in ("yes", "no", "maybe")], ["Yes.", PLAIN]
    ),
    "detectable_format:json_format": lambda: _either(['{"town": "old"}'], [PLAIN, 'Here: {"town": "old"}']),
    "detectable_format:multiple_sections": lambda section_spliter, num_sections: _around(
        _with(lambda index: f"\n{section_spliter} {index + 1}\nIt is calm."), num_sections
    )[:2],
    "detectable_format:number_bullet_lists": lambda num_bullets: _around(
        lambda count: "\n".join(["* It is calm."] * count) or PLAIN, num_bullets, "exactly"
    ),
    "detectable_format:number_highlighted_sections": lambda num_highlights: _around(
        _with(lambda _: " It is *very calm* now."), num_highlights
    ),
    "detectable_format:title": lambda: _either([f"<<The harbour>>\n{PLAIN}"], [PLAIN, f"<Harbour>\n{PLAIN}"]),
    "keywords:existence": _keywords,
    "keywords:forbidden_words": lambda forbidden_words: _either(
        ["Boats leave every morning."], [f"Boats leave {word} morning." for word in forbidden_words]
    ),
    "keywords:frequency": lambda relation, keyword, frequency: _around(
        lambda count: "Boats go." + f" We say {keyword} now." * count, frequency, relation
    ),
    "keywords:letter_frequency": lambda let_relation, letter, let_frequency: _around(
        lambda count: _letters(letter, count), let_frequency, let_relation
    ),
    "language:response_language": lambda language: _either([IN_LANGUAGE[language]], [PLAIN]),
    "length_constraints:nth_paragraph_first_word": _nth_paragraph,
    "length_constraints:number_paragraphs": lambda num_paragraphs: _around(
        lambda count: "\n***\n".join([PLAIN] * count), num_paragraphs, "exactly"
    ),
    "length_constraints:number_sentences": lambda relation, num_sentences: _around(
        lambda count: " ".join(["The sea is calm."] * count), num_sentences, relation
    ),
    "length_constraints:number_words": lambda relation, num_words: _around(
        lambda count: " ".join((PLAIN.split() * count)[:count]), num_words, relation
    ),
    "punctuation:no_comma": lambda: _either([PLAIN], [f"Well, {PLAIN}"]),
    "startend:end_checker": lambda end_phrase: _either(
        [f"{PLAIN} {end_phrase}"], [PLAIN, f"{end_phrase} {PLAIN}"]
    ),
    "startend:quotation": lambda: _either(
        [f'"{PLAIN}"'], [PLAIN, f'"{PLAIN}', f'He said "{PLAIN}" and left.']
    ),
}


def labelled_replies(kind: str, arguments: dict[str, Any]) -> Replies:
    return [(reply, keeps) for reply, keeps in BUILDERS[kind](**arguments) if reply]
