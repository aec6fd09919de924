"""`survival` from a BraTS download to a table of predictions."""

import csv
import json
import shutil
import sys

import pytest

from nnunet_meta import UserError
from nnunet_meta.apps.survival.results import format_fit_result
from nnunet_meta.cli import main
from nnunet_meta.commands.survival import features, fit, predict
from nnunet_meta.data.dataset import DIRECTORY_VARIABLES, Dataset
from nnunet_meta.utils.environment import override_environment
from tests.helpers.downloads import read_voxels, write_volume
from tests.helpers.support import hash_directory, run_command
from tests.helpers.survival_cohort import format_case_name, write_cohort

HEADER = "Brats20ID,Age,Survival_days,Extent_of_Resection"


@pytest.fixture(scope="module")
def fitted_cohort(tmp_path_factory):
    """44 scans. Of the first three patients one has no row, one is censored early, and one is censored late."""
    root = tmp_path_factory.mktemp("survival")
    rows = write_cohort(root / "download", 44)
    special_rows = [
        f"{format_case_name(2)},60,ALIVE (361 days later),NA",
        f"{format_case_name(3)},NA,ALIVE (900 days later),STR",
        f"{format_case_name(99)},5,5,NA",
    ]
    (root / "download/survival_info.csv").write_text("\r\n".join([HEADER, *special_rows, *rows[3:]]))
    with override_environment(**{variable: root / variable for variable in DIRECTORY_VARIABLES}):
        main(["convert", "brats", str(root / "download"), "-d", "1"])
        return root, fit(1, trials=1, sampler="cso"), rows


@pytest.fixture
def dataset(fitted_cohort, nnunet_root, monkeypatch):
    shutil.copytree(fitted_cohort[0], nnunet_root, dirs_exist_ok=True)
    monkeypatch.chdir(nnunet_root)
    return Dataset.find(1)


def read_rows(path):
    with path.open() as stream:
        return {row["case"]: row for row in csv.DictReader(stream)}


def test_fit_learns_signal_and_accounts_for_every_patient(fitted_cohort, dataset):
    result = fitted_cohort[1]
    assert result["listed"] == {
        "rows without a scan": [format_case_name(99)],
        "scans without a row": [format_case_name(1)],
        "left out, as alive and not followed past 15 months": [format_case_name(2)],
        "no age": [format_case_name(3)],
    }
    assert set(result["cases"]) == set(dataset.list_training_cases()) - {format_case_name(1), format_case_name(2)}
    assert result["cross_validation"]["patients"] + result["test"]["patients"] == 42
    assert min(result[part]["models"]["vote"]["accuracy"] for part in ("cross_validation", "test")) > 0.85
    models = result["cross_validation"]["models"]
    assert models["most common class"]["accuracy"] == max(map(sum, models["vote"]["confusion"])) / len(result["cases"])
    for phrase in (
        "most common class",
        "age alone",
        "95% interval",
        "as long",
        "recall",
        "research only",
        format_case_name(99),
    ):
        assert phrase in format_fit_result(result)
    assert "BraTS20_" not in (dataset.results / "nnunet_meta_survival.json").read_text()


def test_predict_runs_without_torch_or_scikit_learn(dataset, nnunet_root):
    main(["convert", "brats", "download", "-d", "1", "-o", "new"])
    masks = shutil.copytree(dataset.raw / "labelsTs", nnunet_root / "masks")
    write_volume(masks / f"{format_case_name(3)}.nii.gz", 0 * read_voxels(next(masks.iterdir())))
    script = (
        "import sys; from nnunet_meta.cli import main; main(sys.argv[1:]); assert 'sklearn' not in sys.modules;"
        "import nnunet_meta.apps.survival.fitting; assert 'torch' not in sys.modules"
    )
    model = ("-m", dataset.results / "nnunet_meta_survival.json")
    output = run_command(
        sys.executable, "-c", script, "survival", "predict", *model, "-i", "new", "--masks", masks, "-o", "p.csv"
    )
    assert "Scans without a mask" in output
    rows = read_rows(nnunet_root / "p.csv")
    assert rows.pop(format_case_name(3))["note"] == "no age; empty mask"
    for case, row in rows.items():
        assert row["class"] == ("long", "mid", "short")[int(case[-3:]) % 3]
        assert sum(float(row[f"p_{kind}"]) for kind in ("short", "mid", "long")) == pytest.approx(1, abs=1e-5)
    assert set(predict("test.csv", dataset=1)["cases"]) == set(dataset.list_test_cases())


def test_features_reads_reference_or_predicted_masks(dataset, nnunet_root, capsys):
    main(["survival", "features", "-d", "1", "-o", "all.csv", "--json"])
    assert len(json.loads(capsys.readouterr().out)["cases"]) == 44
    row = read_rows(nnunet_root / "all.csv")[format_case_name(3)]
    assert (row["age"], row["resection_str"], row["whole_tumour_volume_ml"]) == ("", "1", "0.2")
    case = dataset.list_training_cases()[5]
    write_volume(
        nnunet_root / f"predicted/{case}.nii.gz", read_voxels(dataset.raw / f"labelsTr/{case}.nii.gz").clip(0, 1)
    )
    (row,) = features(1, "one.csv", masks="predicted")["cases"].values()
    assert (row["oedema_share"], row["tumour_core_volume_ml"], row["tumour_core_flair_mean"]) == (1, 0, None)


def test_fit_prefers_user_table_and_rejects_29_patients(fitted_cohort, dataset, nnunet_root):
    rows = [row for row in fitted_cohort[2] if row.partition(",")[0] in dataset.list_training_cases()]
    lines = ["case,age,days,resection,dead", *(f"{row},1" for row in rows[:29]), "nobody,50,50,GTR,1"]
    (nnunet_root / "own.csv").write_text("\n".join([*lines, f"{rows[29].partition(',')[0]},50,100,GTR,0"]))
    with pytest.raises(UserError, match=r"(?s)Only 29 patients.*without a scan: nobody.*without a row.*as alive"):
        fit(1, "model.json", table="own.csv")
    with pytest.raises(UserError, match="Only 5 patients"):
        fit(1, "model.json", groups=r"_0(\d)")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fit -d 1", "already contains.*--overwrite"),
        ("fit -d 1 -o m.json --sampler bees", "Unknown sampler 'bees'"),
        ("fit -d 1 -o m.json --trials 0", "--trials"),
        ("fit -d 1 -o m.json --table ages.csv", "no column headed survival_days"),
        ("fit -d 1 -o m.json --table ages.xlsx", "is a workbook"),
        ("features -d 1 -o ages.csv", "did not write"),
        ("features -d 1 -o f.csv -i nowhere --masks other", "nowhere is not a directory"),
        ("features -d 1 -o f.csv -i other", "Specify both"),
        ("features -d 1 -o f.csv --masks other", "is not on|has size"),
        ("features -d 1 -o f.csv --masks 2023", "has other labels"),
        ("predict -o p.csv", "Specify the model"),
        ("predict -o p.csv -d 1 -m none.json", "none.json does not exist"),
        ("predict -o p.csv -d 1 -m truncated.json", "damaged, or not a survival model"),
        ("predict -o p.csv -d 1 -m new.json", "has format 99"),
        ("predict -o p.csv -d 1 --table resections.csv", "uses age"),
    ],
)
def test_survival_rejects_invalid_input_without_writing(dataset, nnunet_root, line, message):
    case, model = dataset.list_test_cases()[0], json.loads((dataset.results / "nnunet_meta_survival.json").read_text())
    (nnunet_root / "ages.csv").write_text(f"case,age\n{case},50")
    (nnunet_root / "resections.csv").write_text(f"case,resection\n{case},GTR")
    (nnunet_root / "truncated.json").write_text(json.dumps(model | {"features": ["age"]}))
    (nnunet_root / "new.json").write_text(json.dumps(model | {"format": 99}))
    for directory in ("other", "2023"):
        write_volume(
            nnunet_root / f"{directory}/{case}.nii.gz", read_voxels(dataset.raw / f"labelsTs/{case}.nii.gz")[1:]
        )
    labels = {"background": 0, "whole tumour": [1, 2, 3], "tumour core": [1, 3], "enhancing tumour": 3}
    (nnunet_root / "2023/dataset.json").write_text(json.dumps(dataset.read_dataset_json() | {"labels": labels}))
    before = hash_directory(nnunet_root)
    with pytest.raises(UserError, match=message):
        main(["survival", *line.split()])
    assert hash_directory(nnunet_root) == before
