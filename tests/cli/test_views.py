"""The words of `status` and the picture of `top`, from given status objects."""

import io

import pytest
from rich.cells import cell_len
from rich.console import Console

from cachefs.cli import describe
from cachefs.cli.dashboard import History, draw, graph
from tests.cli.command import BOTTLENECK, SHARED, a_plan, a_status

ODD_NAME = "[red]\x1b[2J:smile:\n\udcff"


def words(**changes):
    return "\n".join(f"{label} {line}" for label, line in describe.rows(a_status(**changes)))


def picture(history, columns=80, rows=24, ascii_only=False):
    console = Console(file=io.StringIO(), width=columns, color_system=None)
    console.print(draw(history, columns, rows, ascii_only))
    return console.file.getvalue()


def two_seconds_later(**changes):
    history = History(a_status(**changes))
    opens = {"ram": 2500, "ssd": 200, "shared": 0, "origin": 300}
    history.add(
        a_status(uptime_s=102.0, opens_by_tier=opens, origin_wait_s=5.5, origin_bytes=2 << 30)
        | changes
    )
    return history


@pytest.mark.parametrize(
    ("state", "said"),
    [
        ("following", "Look-ahead on"),
        ("waiting", "no reader has started"),
        ("order differs", "SSD hits only: the reader's order is not the plan's"),
        ("no plan", "SSD hits only: no order was given"),
    ],
)
def test_status_says_whether_look_ahead_is_happening(state, said):
    assert said in words(look_ahead=state)


def test_status_shows_plans_the_bottleneck_and_what_is_wrong():
    text = words(
        bottleneck=BOTTLENECK,
        shared=SHARED,
        errors={"origin": 0, "checksum": 2},
        warnings=["the cache disk is full"],
        plans=[a_plan(), a_plan(name="val.txt", state="waiting", position=0, accuracy=None)],
    )
    for part in (
        "train.txt: following, at 320,000 of 1,281,167, predicted 99% of opens",
        "val.txt: waiting, at 0 of 1,281,167\n",
        "a cache of 600.0 GiB would keep up",
        "redis://cache.example.org:6379 is down",
        "Errors 2 bad checksums",
        "Warnings the cache disk is full",
    ):
        assert part in text


def test_status_leaves_out_what_does_not_apply():
    text = words(plans=[], ttl_s=None, opens=0).lower()
    assert "ttl inf" in text
    assert not any(word in text for word in ("shared", "bottleneck", "plans", "warnings", "%"))


def test_top_shows_rates_and_not_totals():
    lines = {
        line[:14].strip(): line[14:].split() for line in picture(two_seconds_later()).split("\n")
    }
    assert lines["RAM"][:2] == ["90%", "900/s"]
    assert lines["SSD"] == ["0%", "0/s"]
    assert lines["Origin reads"][:2] == ["512.0", "MiB/s"]
    assert lines["Origin wait"][:2] == ["1.50", "readers"]
    assert lines["train.txt"][:5] == ["following", "25%", "99%", "512", "41,000"]


def test_top_shows_no_negative_rate_after_a_remount():
    history = two_seconds_later()
    history.add(a_status(uptime_s=1.0, origin_bytes=0))
    history.add(a_status(uptime_s=2.0, origin_bytes=5))
    assert list(history.series["origin_bytes"]) == [512 << 20, 5]


def test_a_crowded_top_fits_the_screen_and_keeps_its_warnings():
    plans = [a_plan(id=n, name="猫/" * 40 + f"{n}.txt", state="waiting") for n in range(30)]
    plans[-1]["state"] = "following"
    history = two_seconds_later(plans=plans, shared=SHARED, bottleneck=BOTTLENECK)
    lines = draw(history, 80, 24, False).plain.split("\n")
    assert len(lines) <= 24
    assert max(map(cell_len, lines)) <= 80
    for part in ("/29.txt", "more;", "600.0 GiB", "shared cache is down"):
        assert any(part in line for line in lines)


@pytest.mark.parametrize("rows", [3, 8, 14])
def test_a_short_top_keeps_its_warnings(rows):
    lines = draw(two_seconds_later(warnings=["disk full"]), 80, rows, False).plain.split("\n")
    assert len(lines) <= rows
    assert "disk full" in lines[-1]


@pytest.mark.parametrize("columns", [1, 20, 32, 45, 200])
def test_top_draws_at_any_width(columns):
    lines = picture(two_seconds_later(warnings=["w" * 300]), columns).splitlines()
    assert max(map(cell_len, lines)) <= columns


def test_top_shows_names_as_text():
    history = two_seconds_later(origin=ODD_NAME, warnings=[ODD_NAME], plans=[a_plan(name=ODD_NAME)])
    text = picture(history, columns=120)
    assert text.count(r"[red]\x1b[2J:smile:\n\xff") == 3
    assert "\x1b" not in text


def test_top_can_do_with_ascii():
    assert picture(two_seconds_later(origin="/données"), ascii_only=True).isascii()


def test_a_graph_tells_little_from_nothing():
    assert graph([9, 0, 0.001, 50, 100], 4, " 1234") == " 124"
    assert graph([0.5], 4, " 1234", ceiling=1) == "2"
