import csv
import re
import shutil

import pytest

from nnunet_meta import UserError
from nnunet_meta.cli import main
from nnunet_meta.commands.convert import convert
from nnunet_meta.commands.evaluate import evaluate
from tests.helpers import downloads
from tests.helpers.mask_files import make_stripe, write_masks


def read_rows(path):
    with path.open() as table:
        return list(csv.DictReader(table))


def test_evaluate_groups_by_the_grade_that_convert_recorded(tmp_path, capsys):
    references = convert("brats", downloads.write_brats(tmp_path / "brats", 2018, 3), 1, modality="t1").raw / "labelsTr"
    predictions = shutil.copytree(references, tmp_path / "predictions")
    main(["evaluate", str(references), str(predictions), "--by", "grade", "--csv", str(tmp_path / "cases.csv")])
    assert re.search(r"grade +HGG \(small\) +dice of tumour core +2 +1.0000 \(0.0000\)", capsys.readouterr().out)
    assert [row["by_grade"] for row in read_rows(tmp_path / "cases.csv")[::3]] == ["HGG", "HGG", "LGG"]
    with pytest.raises(UserError, match=r"Choose from: grade, size.*add --table"):
        evaluate(references, predictions, by="site")


def test_compare_adds_subgroups_and_keeps_the_tests_on_all_cases(tmp_path, capsys):
    lengths = {"reference": [10] * 12, "old": [5] * 12, "new": [5] * 6 + [10] * 6}
    for name, values in lengths.items():
        write_masks(tmp_path / name, {f"c{index}": make_stripe(length) for index, length in enumerate(values)})
    (table := tmp_path / "sites.csv").write_text("case,site\n" + "".join(f"c{i},{'AB'[i // 6]}\n" for i in range(12)))
    command = ["compare", *(str(tmp_path / name) for name in ("old", "new")), "-r", str(tmp_path / "reference")]
    main([*command, "--csv", str(tmp_path / "all.csv")])
    main([*command, "--csv", str(tmp_path / "by.csv"), "--by", "site", "--table", str(table)])

    overall, *groups = read_rows(tmp_path / "by.csv")
    assert read_rows(tmp_path / "all.csv")[0].items() <= overall.items()
    assert [(row["group"], row["verdict"]) for row in groups] == [("A", "inconclusive"), ("B", "better")]
    assert re.search(r"site +B \(small\) +2 vs 1 +dice +better +6 +1.0000 vs 0.6667", capsys.readouterr().out)
    with pytest.raises(UserError, match="is the input"):
        main([*command, "--csv", str(table), "--overwrite", "--by", "site", "--table", str(table)])
