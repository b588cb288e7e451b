from attnprobe_harness.report.labels import file_stem, rate_label


def test_labels_never_mislead():
    assert [rate_label(share) for share in (0, 0.001, 0.999, 1)] == ["0%", "<1%", ">99%", "100%"]
    assert len({file_stem(name).lower() for name in ("a b", "a/b", "A-B", "a-b")}) == 4
