import csv
import shutil

import pytest

from nnunet_meta import UserError
from nnunet_meta.commands.convert import convert
from nnunet_meta.commands.evaluate import evaluate
from nnunet_meta.commands.plan import plan
from nnunet_meta.commands.report import report
from nnunet_meta.commands.run import run
from nnunet_meta.data.synthetic import generate_phantoms
from nnunet_meta.report.external_scores import _find_unchecked_overlap
from nnunet_meta.utils.filesystem import read_json
from tests.helpers.downloads import create_parent
from tests.helpers.support import TRAINER, build_trainer, hash_directory
from tests.helpers.workers import SHALLOW_RECIPE, complete_search


def add_phantom_set(root, name, patients):
    """Its cases have the names of training cases."""
    loaders = generate_phantoms(max(patients) + 1, 1).loaders
    for index, case in enumerate(loaders[patient]() for patient in patients):
        for kind, scan in {"scans": case.channels[0], "masks": case.mask}.items():
            scan.save(create_parent(root / name / kind / f"phantom_{index:03}_0.nii.gz"))
    return convert("pairs", root / name, 1, test_set=name, images="scans/{case}.nii.gz", masks="masks/{case}.nii.gz")


def read_table(page, name):
    with (page.parent / f"{page.stem}_files/table-{name}.csv").open() as table:
        return list(csv.DictReader(table))


def test_run_scores_each_set_and_report_scores_one_added_later(dataset, tmp_path, monkeypatch):
    monkeypatch.setattr("nnunet_meta.workflows.run.supervise_search", complete_search)
    monkeypatch.setattr("nnunet_meta.workflows.run.write_page", lambda search, report, path, **_: path)
    build_trainer(plan(1, name="Earlier", set=SHALLOW_RECIPE)).run_training()
    options = {
        "no_search": True,
        "set": SHALLOW_RECIPE,
        "baseline": dataset.get_model_directory(TRAINER, "Earlier", "2d"),
    }
    add_phantom_set(tmp_path, "first", [20, 21])
    assert "8 cases" in str(run(1, **options, dry_run=True))
    result = run(1, **options)
    assert (result.test_sets["first"].comparison.cases, result.comparison.cases) == (2, 6)
    assert "External test set first (2 cases" in str(result)

    before = hash_directory(dataset.preprocessed), hash_directory(result.model_folder)
    training_patient = int(dataset.list_training_cases()[0].split("_")[1])
    later = add_phantom_set(tmp_path, "later", [30, 31, 32, training_patient])
    (table := tmp_path / "sites.csv").write_text(
        "case,site\n" + "".join(f"{case},<{index // 4}>\n" for index, case in enumerate(dataset.list_test_cases()))
    )
    page = report(1, pictures=False, by=["site", "size=1"], table=table)
    stored = read_json(page.with_name("report.json"))["test_sets"]["later"]
    for role, dice in {"model": stored["model_dice"], "baseline": stored["comparison"]["baseline_dice"]}.items():
        scores = evaluate(later.raw / "labelsTs", page.parent / stored["predictions"][role], metrics="dice")
        assert dice == pytest.approx(scores["foreground"]["mean"]["dice"])
    assert (stored["case_count"], stored["leaked_case_count"]) == (3, 1)
    assert "3 cases, by case; patients unknown" in page.read_text()
    assert "&lt;0&gt; (small)" in page.read_text()
    assert {row["case"] for row in read_table(page, "set-later-cases")} == {"1", "2", "3"}
    # A group of one patient is not named without pictures.
    assert [row["group"] for row in read_table(page, "subgroup-verdicts")] == ["<0>", "(group 2)", "over 1 pixels"]
    (row,) = read_table(page, "set-later-subgroup-verdicts")
    assert (float(row["model_mean"]), row["verdict"]) == (pytest.approx(stored["model_dice"]), "none")
    table.write_text("case,site\n" + "".join(f"phantom_{i:03}_{scan},A\n" for i in range(15) for scan in (0, 1)))
    with pytest.raises(UserError, match="is ambiguous"):
        report(1, by="site", table=table)

    assert run(1, **options).test_sets["later"].model_dice == stored["model_dice"]
    assert (hash_directory(dataset.preprocessed), hash_directory(result.model_folder)) == before


def test_case_that_became_a_training_case_is_found(dataset, tmp_path):
    test_set = add_phantom_set(tmp_path, "first", [20, 21])
    digests = read_json(test_set.raw / "nnunet_meta_conversion.json")["training_digests"]
    shutil.copy(test_set.list_test_images("phantom_001_0")[0], min(dataset.raw.glob("imagesTr/*")))
    assert _find_unchecked_overlap(test_set, digests, []) == {"phantom_001_0"}
