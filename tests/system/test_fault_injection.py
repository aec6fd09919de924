import json
import os
import subprocess
import sys
from collections import Counter

import pytest

from tests.helpers import fault_injection
from tests.helpers.forkserver import ForkserverProcess
from tests.helpers.paths import REPOSITORY
from tests.helpers.servers import find_program
from tests.helpers.support import COMMAND_TIMEOUT_SECONDS, run_command


def parse_fault_counts(output):
    return Counter(json.loads(output[output.index("{") :])["faults"])


@pytest.mark.parametrize("storage", [[], ["--postgresql", "--population"]], ids=["journal", "postgresql"])
def test_search_loses_and_duplicates_no_trial_under_injected_faults(prepare_dataset, tmp_path, storage):
    if storage and not find_program("postgres"):
        pytest.skip("PostgreSQL is not installed")
    arguments = ["--prepared", str(prepare_dataset("2d")), "--command", "search", *storage]
    arguments += ["--kills", "6", "--trials", "14", "--hang-after", "6s"]
    process = ForkserverProcess(fault_injection.main, arguments, log_file := tmp_path / "faults.log", os.environ)
    process.communicate(COMMAND_TIMEOUT_SECONDS)
    exit_code, output = process.poll(), log_file.read_text()
    process.terminate()
    assert exit_code == 0, output
    assert "Traceback" not in output
    fault_counts = parse_fault_counts(output)
    assert fault_counts.total() == 6 + 3
    assert any("final trainings" in fault for fault in fault_counts)


def test_search_stops_cleanly_on_full_disk_and_resumes(prepare_dataset, tmp_path):
    mount = f'mount -t tmpfs -o size=32m tmpfs "{tmp_path}" && exec "$@"'
    with_small_disk = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    if not find_program("unshare") or subprocess.call([*with_small_disk, "true"]):
        pytest.skip("a small file system cannot be mounted here")
    command = [
        sys.executable,
        "-m",
        fault_injection.__name__,
        "--prepared",
        prepare_dataset("2d"),
        "--command",
        "search",
    ]
    output = run_command(*with_small_disk, *command, "--fill", tmp_path, "--trials", 4, cwd=REPOSITORY)
    assert parse_fault_counts(output).total() == 2
