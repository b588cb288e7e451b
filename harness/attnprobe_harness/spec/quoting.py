import re


def pattern_of(quote: str) -> str:
    """Matches the quote, however its lines are wrapped and its quotation marks typed."""
    words = r"\s+".join(re.escape(word) for word in quote.split())
    return re.sub('["“”]', '["“”]', re.sub("['‘’]", "['‘’]", words))
