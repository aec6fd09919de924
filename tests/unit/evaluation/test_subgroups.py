import numpy as np
import pytest
import scipy

from nnunet_meta import UserError
from nnunet_meta.commands.evaluate import evaluate
from nnunet_meta.evaluation.aggregation import CohortScores
from nnunet_meta.evaluation.contrasts import Contrast
from nnunet_meta.evaluation.factors import Factor, read_factors
from nnunet_meta.evaluation.scorer import CaseScorer, CaseScores
from nnunet_meta.evaluation.subgroups import compare_subgroups, summarize_subgroups


def build_cohort(dice, patients=None):
    cases = {str(i): CaseScores({"1": {"dice": it}}, frozenset([1]), frozenset([1])) for i, it in enumerate(dice)}
    return CohortScores(CaseScorer(metrics=("dice",)), {"1": (1,)}, cases, patients)


def build_factor(name, groups):
    return Factor(name, {it: [str(i) for i in np.flatnonzero(np.equal(groups, it))] for it in dict.fromkeys(groups)})


@pytest.fixture
def read_subgroups(tmp_path):
    def read(key, text, cases="abc", patients=None):
        (path := tmp_path / "table.csv").write_text(text)
        return read_factors([key], list(cases), patients, None, path)[0].subgroups

    return read


@pytest.mark.parametrize(
    "text",
    [
        "case,Site\na,Bonn\nb, bonn\nc,\n",
        "site;;\n\nage;site;file\n1;Ulm;x.png\n2;Bonn;A.nii.gz\n3;Bonn;b.nii.gz\n4;N/A;c.nii.gz\n",
        "case,arm,site\nx,site,Ulm\na,1,Bonn\nb,2,Bonn\nc,3,?\n",
        "patient\tsite\np1\tBonn\np2\tNA\n",
    ],
)
def test_table_column_gives_subgroups_by_case_file_name_or_patient(read_subgroups, text):
    patients = {"a": "p1", "b": "p1", "c": "p2"}
    assert read_subgroups("site", text, patients=patients) == {"Bonn": ["a", "b"], "(missing)": ["c"]}


def test_measurements_are_binned_and_codes_are_not(read_subgroups):
    cases = "abcdefghijkl"
    text = "case;age;mgmt\n" + "".join(f"{case};{40 + i},5;{'+-'[i % 2]}\n" for i, case in enumerate(cases))
    tertiles = {"up to 44.17": list("abcd"), "over 44.17 to 47.83": list("efgh"), "over 47.83": list("ijkl")}
    assert read_subgroups("age", text, cases) == tertiles
    assert read_subgroups("age=41.5", text, cases) == {"up to 41.5": list("ab"), "over 41.5": list(cases[2:])}
    assert len(read_subgroups("age=each", text, cases)) == 12
    assert list(read_subgroups("mgmt", text, cases)) == ["+", "-"]
    assert read_subgroups("grade", "case,grade\na,10\nb,2\nc,2.0\n") == {"2": ["b", "c"], "10": ["a"]}


@pytest.mark.parametrize(
    ("key", "text", "message"),
    [
        ("sit", "case,site\na,1\nb,1\nc,1", "Did you mean 'site'"),
        ("site", "case,site\na,1\nb,1", "has no row for c"),
        ("site", "case,site\na,1\nb,1\nc,1\nc,2", "gives c several values"),
        ("site", "case,site,Site\na,1,1\nb,1,1\nc,1,1", "2 columns named"),
        ("age=60", "case,age\na,1\nb,>89\nc,1", "b has '>89'"),
        ("volume=60", "case;volume\na;1\nb;1,234\nc;1", "b has '1,234'"),
        ("age=60,40", "case,age\na,1\nb,1\nc,1", "ascending limits"),
    ],
)
def test_ambiguous_table_or_key_is_refused(read_subgroups, key, text, message):
    with pytest.raises(UserError, match=message):
        read_subgroups(key, text)


def test_lesion_size_is_the_reference_volume_of_all_labels_or_of_one():
    references = {name: np.zeros((4, 8, 8), np.uint8) for name in ("empty", "large", "small")}
    references["small"][0, 0, :2], references["large"][0], references["large"][1, 0, 0] = 2, 1, 2
    predictions = references | {"small": references["empty"]}
    result = evaluate(references, predictions, spacing=(5, 1, 1), by=["size=10", "size:2=5"])
    means = {(row["by"], row["group"]): row["mean"] for row in result["subgroups"] if row["label"] is None}
    assert means == {
        ("size", "up to 10 mm³"): 0,
        ("size", "over 10 mm³"): 1,
        ("size", "(empty reference)"): None,
        ("size:2", "up to 5 mm³"): 1,
        ("size:2", "over 5 mm³"): 0,
        ("size:2", "(empty reference)"): None,
    }


def test_summary_marks_small_groups_and_corrects_over_the_factors():
    dice = np.linspace(0.5, 0.9, 25)
    factors = [build_factor("site", ["A"] * 10 + ["B"] * 12 + ["C"] * 3), build_factor("sex", ["f", "m"] * 12 + ["f"])]
    first, second, third, *_ = summarize_subgroups(build_cohort(dice), factors, ["dice"])
    assert [row["is_small"] for row in (first, second, third)] == [False, False, True]
    assert second["mean"] == pytest.approx(dice[10:22].mean())
    assert first["heterogeneity_p_holm"] == pytest.approx(2 * scipy.stats.kruskal(dice[:10], dice[10:22]).pvalue)


def test_equal_subgroups_are_rarely_called_different_although_patients_span_them():
    rng, patients, positive_count = np.random.default_rng(0), {str(i): f"p{i // 4}" for i in range(96)}, 0
    for _ in range(200):
        dice = np.repeat(rng.beta(8, 2, 24), 4) + rng.normal(0, 0.01, 96)
        # One case in ten is outside its patient's group.
        groups = (np.repeat(rng.integers(0, 2, (3, 24)), 4, axis=1) + (rng.random((3, 96)) < 0.1)) % 2
        factors = [build_factor(str(index), values.astype(str).tolist()) for index, values in enumerate(groups)]
        rows = summarize_subgroups(build_cohort(dice, patients), factors, ["dice"])
        positive_count += any((row["heterogeneity_p_holm"] or 1) <= 0.05 for row in rows)
    assert positive_count <= 14


def test_comparison_finds_a_gain_in_one_subgroup_only():
    baseline = np.linspace(0.5, 0.7, 45)
    differences = np.random.default_rng(0).normal(0, 0.01, 45) + 0.1 * (np.arange(45) >= 20)
    contrast = Contrast("new", "old", "dice", None, [build_cohort(baseline + differences)], [build_cohort(baseline)])
    rows = compare_subgroups([contrast], [build_factor("site", ["A"] * 20 + ["B"] * 20 + ["C"] * 5)])
    assert [(row["verdict"], row["is_small"]) for row in rows] == [
        ("inconclusive", False),
        ("better", False),
        ("inconclusive", True),
    ]
    assert rows[1]["t_test_p_holm"] == pytest.approx(3 * scipy.stats.ttest_1samp(differences[20:40], 0).pvalue, 1e-6, 0)
    assert rows[0]["heterogeneity_p"] == pytest.approx(scipy.stats.kruskal(differences[:20], differences[20:40]).pvalue)
