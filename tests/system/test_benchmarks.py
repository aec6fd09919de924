"""The benchmarks' entry point, as a command."""

import json
import subprocess
import sys

from tests.helpers.paths import REPOSITORY


def run_benchmarks(*arguments):
    command = [sys.executable, "-m", "benchmarks", *map(str, arguments)]
    return subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True)


def test_entry_point_rejects_unknown_name_and_lists_benchmarks():
    process = run_benchmarks("search.missing")
    assert process.returncode == 2
    assert all(text in process.stderr for text in ("'search.missing'", "end_to_end", "gpu.checks", "search.samplers"))


def test_results_file_is_reused_and_completed(tmp_path):
    path, key = tmp_path / "evaluation.verdict_rates.jsonl", {"scenario": "+3, SD 3", "repetitions": 1, "seed": 0}
    stored = [key | {"patient_count": 5, "rate": 0.123}, key | {"patient_count": 10, "seed": 1, "rate": 0.456}]
    path.write_text("".join(json.dumps(row) + "\n" for row in stored))
    output = run_benchmarks("evaluation.verdict_rates", "--repetitions", 1, "--results", tmp_path).stdout
    assert "12.3%" in output
    assert "45.6%" not in output
    assert len(path.read_text().splitlines()) == 7 * 7 + 1
