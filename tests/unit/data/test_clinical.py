"""Variants of clinical tables. A living patient must never be counted as a death."""

import pytest

from nnunet_meta import UserError
from nnunet_meta.apps.survival.outcomes import LONG, MID, SHORT, assign_classes, get_survival_class
from nnunet_meta.data.clinical import read_clinical_table
from nnunet_meta.io.table import parse_table


def read_details(text):
    details = {"a": {}, "b": {}}
    table = parse_table(text, "table", {case: case for case in details})
    summary = read_clinical_table(table, "table", details, {"age", "resection", "survival", "status"})
    return details, summary.unmatched_names


@pytest.mark.parametrize(
    "text",
    [
        "id,Age,Survival\na,61.5,210\nb,70,ALIVE (150 days later)",
        "id,age,survival_days,dead\na,61.5,210,1\nb,70,150,0",
        "id,age,days,alive\na,61.5,210,no\nb,70,150,TRUE",
        "id,age,time,event\na,61.5,210.0,1.0\nb,70,150.0,0.0",
        "id,age,OS,censored,sex\na,61.5,210,0,1\nb,70,150,1,0",
        "id,AGE,OS_STATUS,OS_MONTHS\na,61.5,1:DECEASED,7\nb,70,0:LIVING,5.0",
        "id,age,survival_status,SurvivalDays\na,61.5,Dead,210\nb,70,Alive,150",
        "id,Age at MRI,OS,1-dead 0-alive\na,61.5,210,1\nb,70,150,0",
        "id,age,survival,how it ended\na,61.5,210,died\nb,70,150,lost to follow-up",
        "id,age,overall survival (mo),progression-free survival,death\na,61.5,7,1,y\nb,70,5,2,n",
        "id,age,survival,Last status\na,61.5,210,DOD\nb,70,150,NED",
        "id,age,survival,Follow-up status\na,61.5,210,DOC\nb,70,150,LTFU",
        "id,age,survival,Status at last follow-up\na,61.5,210,Died of disease\nb,70,150,Alive with disease",
        "id,age,survival,Verlauf\na,61.5,210,verstorben\nb,70,150,AWD",
        "id;age;survival;verstorben\na;61,5;210;ja\nb;70;150;Nein",
        "Age and survival;;;\n\nAge (years);id;Survival (months);Vital status\n61,5;A;7,0;dead\n;;;\n70;B;5;alive",
    ],
)
def test_clinical_table_variants_yield_one_death_and_one_survivor(text):
    details, unmatched = read_details(text)
    assert details["a"] == {"age": 61.5, "survival_days": 210, "alive": False}
    assert details["b"] == {"age": 70, "survival_days": 150, "alive": True}
    assert (get_survival_class(details["a"]), get_survival_class(details["b"]), unmatched) == (SHORT, None, [])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,survival,status\na,210,1\nb,150,0", "name its column 'dead' or 'alive'"),
        ("id,OS.time,OS\na,210,1\nb,150,0", "'OS.time' and 'OS' could each be the survival"),
        ("id,survival,E\na,210,1\nb,150,0", "whether the column 'E' is the vital status"),
        ("id,survival,E\na,210,2\nb,150,1", "whether the column 'E' is the vital status"),
        ("id,survival,censored (0=yes)\na,210,1\nb,150,0", "is the vital status"),
        ("id,survival,date of death\na,210,2020-01-02\nb,150,", "is the vital status"),
        ("id,survival,remark\na,210,\nb,150,still alive in May", "is the vital status"),
        ("id,survival,Ereignis\na,210,ja\nb,150,nein", "whether the column 'Ereignis' is the vital status"),
        ("id,survival,Last status\na,210,DOD\nb,150,XYZ", "b has 'XYZ'"),
        ("id,survival,stan\na,210,zmarł\nb,150,żyje", "whether the column 'stan' is the vital status"),
        ("id,survival,code\na,210,3\nb,150,99", "whether the column 'code' is the vital status"),
        ("id,survival,†\na,210,2019\nb,150,", "whether the column '†' is the vital status"),
        ("id,survival,\na,210,\nb,150,x", "is the vital status"),
        ("id,survival,dead\na,ALIVE,1\nb,150,0", "a has the alive False here"),
        ("id,survival\na,12.5\nb,3", "'12.5', which is not a whole number of days"),
        ("id,survival\na,-4\nb,>300", "'-4'.*\n.*'>300'"),
        ("id,age,survival\na,22000,5\nb,70,3", "not an age in years"),
    ],
)
def test_clinical_table_rejects_ambiguous_columns_and_cells(text, message):
    with pytest.raises(UserError, match=message):
        read_details(text)


def test_clinical_table_reports_unmatched_rows_and_leaves_blank_status_unknown():
    details, unmatched = read_details(
        "id,survival,status,EOR\nx,5,dead,GTR\na,210,,biopsy\ny,9,alive,\nb,500,,Gross total\nnote"
    )
    assert unmatched == ["x", "y"]
    assert (details["a"]["resection"], details["b"]["resection"]) == ("biopsy", "GTR")
    assert assign_classes("ab", details, {}) == ({"b": LONG}, {"left out, with no vital status": ["a"]})


def test_clinical_table_ignores_covariate_columns():
    details, _ = read_details("id,survival,Sex,IDH1 status,Grade,volume\na,210,1,mutant,HGG,12.5\nb,150,0,,LGG,40")
    assert [case["alive"] for case in details.values()] == [False, False]


def test_clinical_table_infers_no_death_from_follow_up_time():
    details, _ = read_details("id,days_to_last_follow_up\na,210\nb,500")
    assert (get_survival_class(details["a"]), get_survival_class(details["b"])) == (None, LONG)


def test_survival_classes_change_at_10_and_15_months():
    days = (0, 299, 300, 450, 451)
    assert [get_survival_class({"survival_days": day, "alive": False}) for day in days] == [
        SHORT,
        SHORT,
        MID,
        MID,
        LONG,
    ]
    assert [get_survival_class({"survival_days": day, "alive": True}) for day in days] == [None, None, None, None, LONG]


def test_assign_classes_counts_each_patient_once():
    details = {case: {"survival_days": 100, "alive": False} for case in "abc"}
    classes, excluded = assign_classes("abc", details, {"a": "one", "b": "two", "c": "one"})
    assert (list(classes), list(excluded.values())) == (["a", "b"], [["c"]])
