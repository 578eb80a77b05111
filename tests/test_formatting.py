"""Figures as they are shown."""

from decodescope.formatting import format_duration, format_number, quoted


def test_a_code_fence_is_not_lost_among_its_quotes():
    assert [quoted("{"), quoted("```")] == ["`{`", '"```"']


def test_three_significant_digits():
    assert [format_number(value) for value in (1234.5, 99.96, 0.012345, None)] == [
        "1,230",
        "100",
        "0.0123",
        "–",
    ]
    assert [format_duration(value) for value in (0.0421, 0.9996, 1500)] == [
        "42.1 µs",
        "1.00 ms",
        "1.50 s",
    ]
