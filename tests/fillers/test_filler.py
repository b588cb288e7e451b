"""The sources of filler, and where their text is cut."""

import re
from itertools import islice

import pytest

from attnprobe_harness.config.suite import FillerConfig
from attnprobe_harness.errors import InputError
from attnprobe_harness.fillers.base import sentence_starts
from attnprobe_harness.prompts.prompt_spec import make_canary

LONG = "This licence paragraph is long enough that a second copy of it would count as repeated text."


def files(tmp_path, *texts):
    for index, text in enumerate(texts):
        (tmp_path / f"{index}.txt").write_bytes(text.encode())
    return FillerConfig(files=[f"{tmp_path}/*.txt"]).open()


def test_prose_is_seeded_and_repeats_no_sentence_in_200k_tokens():
    source = FillerConfig(source="prose").open()
    paragraphs = list(islice(source.documents(1), 2500))
    sentences = re.split(r"(?<=\.) ", " ".join(paragraphs))
    assert len(set(sentences)) == len(sentences) > 12_000
    assert next(source.documents(1)) == paragraphs[0] != next(source.documents(2))


def test_documents_stay_whole_and_are_shuffled_by_the_seed(tmp_path):
    texts = [f"Title {n}\n\nFirst part of {n}.\n\nSecond part of {n}." for n in range(8)]
    source = files(tmp_path, *texts)
    assert sorted(source.documents(1)) == texts
    assert list(source.documents(1)) != list(source.documents(2))


def test_copies_and_empty_files_add_nothing(tmp_path):
    source = files(tmp_path, f"One.\n\n{LONG}", f"\ufeffOne.\r\n\r\n{LONG}\r\n", f"Two.\n\n{LONG}", " \n")
    assert sorted(source.documents(0)) == [f"One.\n\n{LONG}", "Two."]


def test_unusable_files_are_named(tmp_path):
    with pytest.raises(InputError, match="no file matches"):
        files(tmp_path)
    with pytest.raises(InputError, match=r"0\.txt has over 4,000 characters with no space"):
        files(tmp_path, "An image: " + "QUJD" * 2000)


def test_text_is_cut_at_sentence_ends_and_long_sentences_between_words():
    text = "Pi is 3.14. “Really?” Yes\n  indented 你好。再见！" + " word" * 200
    starts = list(sentence_starts(text, "text"))
    pieces = [text[a:b] for a, b in zip(starts, [*starts[1:], None], strict=True)]
    assert pieces[:4] == ["Pi is 3.14. ", "“Really?” ", "Yes\n  ", "indented 你好。"]
    assert all(len(piece) <= 400 and piece.startswith("word") for piece in pieces[5:])


def test_each_repeat_has_its_own_canary():
    assert len({make_canary(seed, repeat) for seed in range(3) for repeat in range(30)}) == 90


def test_documents_past_the_limit_are_refused_unread(tmp_path):
    for name in "ab":
        with (tmp_path / f"{name}.txt").open("wb") as file:
            file.truncate(101_000_000)
    with pytest.raises(InputError, match="limit of 200 MB"):
        FillerConfig(files=(str(tmp_path / "*.txt"),)).open()
