"""The benchmark's apparatus: it notices wrong bytes and warm pages, and reports what it measured.

No scenario runs here, since each empties the whole machine's caches.
"""

import io
import os
import re
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner
from PIL import Image

from tools import CHECKOUT
from tools.bench import BenchError, machine, publish
from tools.bench.__main__ import main, select
from tools.bench.datasets import Files, Photos, shuffled
from tools.bench.lab import Lab, Settings
from tools.bench.readers import read_epoch, train
from tools.bench.results import Table
from tools.bench.scenarios import SCENARIOS
from tools.bench.systems import System


@pytest.fixture
def table():
    table = Table("A setting.")
    row = table.row("Wait", versus="ssd", at_most=(1.0, 0.8))
    for system, samples in {"origin": [7000], "ssd": [200, 100, 900], "direct": [180]}.items():
        for sample in samples:
            row.add(system, sample)
    return table


def test_a_table_judges_the_ratio_of_medians(table):
    cells = [cell.strip() for cell in table.as_markdown().splitlines()[-1].split("|")[1:-1]]
    assert cells == ["Wait", "7,000", "200", "180", "0.90× SSD", "≤ 1× met, ≤ 0.8× **missed**"]


def test_users_are_shown_no_targets_and_no_baseline(table):
    table.rows[0].add("baseline", 360)
    cells = table.for_users().as_markdown().splitlines()[-1].split("|")[1:-1]
    assert [cell.strip() for cell in cells] == ["Wait", "7,000", "200", "180", "0.90× SSD"]


def test_no_verdict_is_given_without_the_baseline(table):
    del table.rows[0].samples["ssd"]
    assert table.as_json()["rows"][0]["targets"] == {}


def test_a_baseline_is_measured_wherever_the_direct_engine_is(table, tmp_path):
    with Lab(Settings(tmp_path, repeats=1, baseline=tmp_path / "old")) as lab:
        assert [name for _, name in lab.rounds(["ssd", "direct"])] == ["ssd", "direct", "baseline"]
        assert lab.chosen(["ssd"]) == ["ssd"]
        assert lab.cachefs("baseline", tmp_path).command == [str(tmp_path / "old")]
    table.rows[0].add("baseline", 360)
    assert "0.90× SSD, 0.50× baseline" in table.as_markdown()


def test_the_chart_is_drawn_to_scale(table):
    svg = ElementTree.fromstring(publish.chart(table))
    _, _, direct, ssd = (bar.get("width") for bar in svg.iterfind("{*}rect"))
    assert float(direct) / float(ssd) == pytest.approx(0.9, abs=0.01)


def test_publishing_shows_each_table_once_and_nothing_of_an_earlier_run(table, tmp_path):
    page, others = tmp_path / "performance.md", tmp_path / "measurements.md"
    page.write_text("".join(f"<!-- {n} -->earlier<!-- /{n} -->kept" for n in ("machine", "a", "b")))
    others.write_text("earlier")
    publish.write(tmp_path, "two cores", {"a": table, "c": table})
    words = re.compile("earlier|kept|two cores|`.`")
    assert words.findall(page.read_text()) == ["two cores", "kept", "`a`", "kept", "kept"]
    assert words.findall(others.read_text()) == ["`c`"]


def test_the_published_page_has_no_gap():
    assert set(publish.places(CHECKOUT / "docs")) <= {"machine", *SCENARIOS}
    assert not re.search(r"-->\s*<!-- /", (CHECKOUT / "docs/performance.md").read_text())


def test_a_family_name_selects_its_scenarios():
    assert select(["wait", "ttl", "wait-4k"]) == ["wait-110k", "wait-4k", "ttl"]


@pytest.mark.parametrize("arguments", [["nothing"], ["--only", "nfs"], ["--quick", "--publish"]])
def test_wrong_usage_is_refused(arguments):
    assert CliRunner().invoke(main, arguments).exit_code == 2


def test_readers_notice_a_wrong_file(tmp_path):
    dataset, system = Files(20, 4000), System("ssd", tmp_path)
    dataset.write(tmp_path)
    assert read_epoch(system, dataset, shuffled(20, 0), readers=2, cold=False).files == 20
    (tmp_path / dataset.path(7)).write_bytes(dataset.content(8))
    with pytest.raises(BenchError, match=dataset.path(7)):
        read_epoch(system, dataset, range(20), readers=2, cold=False)


def test_the_loader_keeps_the_order():
    order = shuffled(50, 1)
    assert train(str, order, lambda: None, loaders=3, batch=4).results == list(map(str, order))


def test_resident_pages_are_counted(tmp_path):
    path = tmp_path / "data"
    path.write_bytes(bytes(machine.MIB))
    os.truncate(path, machine.GIB)
    assert machine.resident_bytes(path) == machine.MIB


def test_photos_decode_and_have_the_size_asked_for():
    content = Photos(10, 110_000).content(3)
    with Image.open(io.BytesIO(content)) as image:
        image.load()
        assert image.info["comment"] == b"0000003.jpg"
    assert len(content) == pytest.approx(110_000, rel=0.03)


def test_the_demo_runs_and_leaves_nothing(tmp_path):
    command = [sys.executable, "-m", "tools.bench.demo", "--files", "20", "--folder", tmp_path]
    output = subprocess.run(command, cwd=CHECKOUT, stdout=subprocess.PIPE, text=True, check=True)
    timed = re.findall(r"^  (\S.*?) +[\d.]+ s .* files/s$", output.stdout, re.MULTILINE)
    assert timed == ["slow origin", "cachefs, epoch 1", "cachefs, epoch 2", "local SSD"]
    assert os.listdir(tmp_path) == []
