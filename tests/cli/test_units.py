import math

import pytest

from cachefs import units
from cachefs.cli.options import parse_address
from cachefs.errors import UsageError
from cachefs.printable import printable


@pytest.mark.parametrize(
    ("parse", "text", "value"),
    [
        *((units.parse_size, text, 200 << 30) for text in ("200G", "200gb", "200 GiB", "200Gi")),
        (units.parse_size, "1.5TiB", 3 << 39),
        (units.parse_size, "0", 0),
        (units.parse_size, "512b", 512),
        (units.parse_rate, "100M", 100 << 20),
        (units.parse_rate, "100MiB/s", 100 << 20),
        (units.parse_reserve, "10%", (0, 0.1)),
        (units.parse_reserve, "50G", (50 << 30, 0)),
        (units.parse_reserve, "0", (0, 0)),
        (units.parse_duration, "1h", 3600),
        (units.parse_duration, "250ms", 0.25),
        (units.parse_duration, "0", 0),
        (units.parse_duration, "INF", math.inf),
        (parse_address, "0.0.0.0:9464", ("0.0.0.0", 9464)),
        (parse_address, "[::1]:9464", ("::1", 9464)),
        (parse_address, ":9464", ("127.0.0.1", 9464)),
        (parse_address, "9464", ("127.0.0.1", 9464)),
    ],
)
def test_values_are_read_as_people_write_them(parse, text, value):
    assert parse(text) == value


@pytest.mark.parametrize(
    ("parse", "texts"),
    [
        (units.parse_size, ["200", "", "-1G", "G", "1e9", "nan", "2 GG", "9" * 400 + "G"]),
        (units.parse_rate, ["0", "100", "100Mbit/s"]),
        (units.parse_reserve, ["101%", "%", "-5%", "10"]),
        (units.parse_duration, ["-1", "nan", "1 week", ""]),
        (parse_address, ["host", "host:", "host:0", "host:65536", "::1:80", "http://host:80"]),
    ],
)
def test_a_bad_value_is_refused_with_an_example(parse, texts):
    for text in texts:
        with pytest.raises(UsageError, match="; write it like"):
            parse(text)


def test_figures_are_shown_in_a_fitting_unit():
    assert [units.format_size(n) for n in (0, 1023, 1536, 5 << 50)] == [
        *("0 B", "1023 B", "1.5 KiB", "5120.0 TiB")
    ]
    assert [units.format_duration(s) for s in (0, 0.00025, 0.05, 90, 3600, 3 * 86400)] == [
        *("0 s", "0.25 ms", "50 ms", "90.0 s", "1 h", "3 d")
    ]


def test_names_are_shown_as_text():
    assert printable("données 猫") == "données 猫"
    assert printable("a\x1b[2J\n\x9b\u202e\udcff") == r"a\x1b[2J\n\x9b\u202e\xff"
