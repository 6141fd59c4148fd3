import errno
import json
import os
import shlex
import signal
import time

import pytest

from cachefs.doctor import checks, disks, examine, sample
from cachefs.doctor.deadline import NoAnswer, within
from cachefs.doctor.verdict import Machine, judge
from tests.cli.command import cachefs
from tools.slow_origin import SlowOrigin

MACHINE = Machine(
    cache_latency_s=0.0002, cache_room_bytes=500 << 30, memory_bytes=16 << 30, same_disk=False
)
NAS = sample.OriginSample(
    files=1_000_000,
    complete=False,
    total_bytes=100 << 30,
    read_sizes=[110_000],
    unreadable=0,
    latency_s=0.008,
    slow_latency_s=0.02,
    parallel_reads_per_s=900,
    bytes_per_s=100 << 20,
)


@pytest.fixture
def dataset(tmp_path):
    for number in range(120):
        file = tmp_path / f"data/class{number % 6}/{number}.jpg"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(bytes(10_000))
    return tmp_path / "data"


def test_a_slow_origin_is_measured_and_a_cache_advised(dataset, tmp_path):
    cache = tmp_path / "cache"
    with SlowOrigin(dataset, tmp_path / "nas", latency_s=0.02) as origin:
        result = cachefs("doctor", origin.path, "--cache-dir", cache, "--min-free=0", "--json")
        calls = origin.counters()
    report = json.loads(result.stdout)
    assert result.returncode == 0, report
    assert "a trial mount worked" in [check["text"] for check in report["checks"]]
    assert report["measurements"]["origin_latency_s"] >= 0.02
    assert report["measurements"]["total_bytes"] == 1_200_000
    assert report["verdict"]["helps"]
    command = f"cachefs mount --cache-dir {cache} --min-free 0B {origin.path} "
    assert command in report["verdict"]["commands"][0]
    assert calls["read_bytes"] and not calls["write_bytes"] and not calls["create"]
    assert not cache.exists()


def test_a_cache_on_the_origins_own_disk_is_advised_against(dataset, tmp_path):
    result = cachefs("doctor", dataset, env={"CACHEFS_CACHE_DIR": str(tmp_path / "cache")})
    assert result.returncode == 0, result.stdout
    assert "will not help: it would be on the same disk" in result.stdout
    assert "cachefs mount --" not in result.stdout


def test_each_fault_of_the_origin_has_a_remedy(dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(checks, "check_fuse", list)
    monkeypatch.setattr(checks, "check_mounts", list)

    def fault(origin):
        report = examine.examine(examine.Question(str(origin), str(tmp_path), None, (0, 0.0)))
        (finding,) = (finding for finding in report.findings if finding.level == "fail")
        assert finding.remedy and not report.verdict
        return finding.text

    (tmp_path / "empty").mkdir()
    assert "no files" in fault(tmp_path / "empty")
    assert "No such file" in fault(tmp_path / "absent")
    assert "Not a directory" in fault(dataset / "class0/0.jpg")
    with SlowOrigin(dataset, tmp_path / "nas", latency_s=0) as origin:
        origin.fail("open", errno.EACCES)
        assert "Permission denied" in fault(origin.path)
        origin.hold("opendir")
        monkeypatch.setattr(examine, "ORIGIN_PATIENCE_S", 0.2)
        assert "did not answer" in fault(origin.path)
        origin.heal()


def test_faults_of_the_machine_have_remedies(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    (tmp_path / "file").touch()
    for finding, level, remedy in (
        (checks.check_device(str(tmp_path / "fuse")), "fail", "modprobe fuse"),
        (checks.check_fusermount(), "fail", "install fuse3"),
        (checks.check_kernel("4.19.0-27-amd64"), "warn", "--engine fusepy"),
        (checks.check_kernel("5.15.0"), "ok", ""),
        (checks.check_cache_disk(str(tmp_path / "file/cache"), 1 << 30), "fail", "--cache-dir"),
        (checks.check_cache_disk(str(tmp_path), 0), "warn", "--min-free"),
    ):
        assert finding.level == level and remedy in finding.remedy


def test_a_cache_that_mount_would_refuse_fails_even_on_an_ssd(slow, monkeypatch):
    """ntfs-3g, for one, is FUSE on a block device."""
    monkeypatch.setattr(disks, "storage_of", lambda path: disks.Storage("ssd", "fuseblk", 1))
    assert checks.check_cache_disk(str(slow.path / "cache"), 1 << 40).level == "fail"


def test_a_small_tree_is_counted_and_a_large_one_estimated(dataset, monkeypatch):
    (dataset / "class0/loop").symlink_to(dataset)
    os.mkfifo(dataset / "class0/pipe")
    whole = sample.find_files(str(dataset), budget_s=60)
    assert (whole.files, whole.complete, len(set(whole.paths))) == (120, True, 120)

    listed, scan = [], sample._Folder.scan

    def one_second_a_folder(folder, deadline):
        whole = scan(folder, float("inf"))
        listed.append(folder)
        return whole

    monkeypatch.setattr(sample._Folder, "scan", one_second_a_folder)
    monkeypatch.setattr(sample.time, "monotonic", lambda: len(listed))
    part = sample.find_files(str(dataset), budget_s=3)
    assert (part.files, part.complete, len(part.paths)) == (120, False, 40)


def test_a_few_large_files_do_not_stand_for_many_small_ones(dataset, monkeypatch):
    monkeypatch.setattr(sample, "_MAX_READS", 5)
    (dataset / "annotations.json").write_bytes(bytes(1_000_000))
    for folder in list(dataset.glob("class[1-5]")):
        for file in folder.iterdir():
            file.rename(dataset / "class0" / file.name)
    sizes = {sample.sample_origin(str(dataset)).total_bytes for _ in range(20)}
    # Ten of the eleven sampled files are read, so the large one is sometimes left out.
    assert 1_200_000 <= min(sizes) <= max(sizes) <= 2_400_000


def test_a_top_folder_that_takes_all_the_time_still_yields_files(dataset):
    assert sample.find_files(str(dataset), budget_s=0).paths


def test_folders_that_cannot_be_listed_are_owned_up_to(dataset, monkeypatch):
    scandir, closed = os.scandir, ["class0"]

    def guarded(path):
        if any(name in str(path) for name in closed):
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return scandir(path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", guarded)
        assert not sample.find_files(str(dataset)).complete
        closed.append("/class")
        with pytest.raises(PermissionError):
            sample.find_files(str(dataset))


def test_the_verdict_follows_the_figures():
    verdict = judge("/nas/my set", NAS, MACHINE, [])
    assert verdict.helps and verdict.gain == pytest.approx(40) and len(verdict.reasons) == 1
    assert shlex.split(verdict.commands[0])[:3] == ["cachefs", "mount", "/nas/my set"]

    small = judge("/nas", NAS, MACHINE._replace(cache_room_bytes=40 << 30), [])
    assert "40% of the data fits, so each epoch still fetches 60.0 GiB" in small.reasons[1]
    assert "takes 10 min" in small.reasons[1]
    assert "RAM" in judge("/nas", NAS, MACHINE._replace(memory_bytes=1 << 40), []).reasons[1]
    assert not judge("/nas", NAS, MACHINE._replace(cache_latency_s=0.006), []).helps
    assert not judge("/nas", NAS._replace(latency_s=0.00045), MACHINE, []).helps
    assert not judge("/nas", NAS, MACHINE._replace(cache_room_bytes=0), []).helps


def test_disks_are_told_apart(tmp_path):
    def disk(name, rotational, vendor="ATA"):
        for file, text in (("queue/rotational", rotational), ("device/vendor", vendor)):
            (tmp_path / name / file).parent.mkdir(parents=True)
            (tmp_path / name / file).write_text(f"{text}\n")
        return tmp_path / name

    partition = disk("sda", 1) / "sda1"
    partition.mkdir()
    (partition / "partition").touch()
    ssd, volume = disk("nvme0n1", 0), disk("dm-0", 0)
    (volume / "slaves").mkdir()
    for member in (ssd, partition):
        (volume / "slaves" / member.name).symlink_to(member)
    assert disks.block_device_kind(ssd) == "ssd"
    assert disks.block_device_kind(partition) == "spinning"
    assert disks.block_device_kind(volume) == "spinning"
    assert disks.block_device_kind(disk("vda", 1)) == "virtual"
    assert disks.block_device_kind(disk("sdb", 1, "QEMU")) == "virtual"
    assert disks.block_device_kind(tmp_path / "absent") == "unknown"


def test_a_cache_on_a_slow_filesystem_is_warned_of(dataset, tmp_path):
    with SlowOrigin(dataset, tmp_path / "nas", latency_s=0) as slow:
        assert "looks slow" in disks.slow_cache_warning(str(slow.path / "new/cache"), None)
    assert disks.slow_cache_warning("/dev/shm/cache", disks.storage_of(str(dataset))) is None


def test_a_deadline_passes_on_results_and_errors_and_gives_up():
    assert within(30, lambda: bytes(1 << 20)) == bytes(1 << 20)
    with pytest.raises(FileNotFoundError):
        within(30, lambda: os.stat(""))
    with pytest.raises(NoAnswer):
        within(0.05, lambda: time.sleep(60))
    with pytest.raises(NoAnswer):
        within(30, lambda: signal.raise_signal(signal.SIGKILL))
