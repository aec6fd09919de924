import math
import threading
import time

import pytest

from nnunet_meta.search.workers.device_slot import DeviceSlot
from nnunet_meta.utils.hardware import Hardware
from nnunet_meta.utils.parallel import read_cpu_quota


def test_exclusive_device_slot_waits_for_earlier_holders_and_blocks_later_ones(tmp_path):
    events = []

    def acquire_slot(index, exclusive):
        slot = DeviceSlot(lock_directory=tmp_path, index=index, count=3)
        return slot.acquire(exclusive=exclusive, on_wait=lambda: None)

    def train(index, exclusive):
        with acquire_slot(index, exclusive):
            events.append(index)

    threads = [threading.Thread(target=train, args=arguments) for arguments in ((1, True), (2, False))]
    with acquire_slot(0, exclusive=False):
        train(2, exclusive=False)
        for thread in threads:
            thread.start()
            time.sleep(0.5)
        events.append(0)
    for thread in threads:
        thread.join()
    assert events == [2, 0, 1, 2]


def test_workers_are_distributed_over_visible_gpus(monkeypatch, tmp_path):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    assert Hardware.select(None, None, None) == Hardware("cuda", 2)
    environments = map(Hardware("cuda", 3).build_worker_environment, range(3))
    assert [environment["CUDA_VISIBLE_DEVICES"] for environment in environments] == ["3", "5", "3"]
    slots = [DeviceSlot.for_worker(index, worker_count=3, device_count=2, lock_root=tmp_path) for index in range(3)]
    assert [(slot.index, slot.count) for slot in slots] == [(0, 2), (0, 1), (1, 2)]


@pytest.mark.parametrize(
    ("membership", "files", "expected_cores"),
    [
        ("0::/job/step", {"job/cpu.max": "250000 100000", "job/step/cpu.max": "max 100000"}, 2.5),
        ("4:cpu,cpuacct:/box", {"cpu,cpuacct/cpu.cfs_quota_us": "3000", "cpu,cpuacct/cpu.cfs_period_us": "1000"}, 3),
        ("1:cpu:/\n0::/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "1000"}, math.inf),
    ],
)
def test_read_cpu_quota_parses_cgroup_files(tmp_path, membership, files, expected_cores):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert read_cpu_quota(tmp_path / "membership", tmp_path) == expected_cores
