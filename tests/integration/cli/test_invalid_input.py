"""Invalid input raises one message that names the cause, and changes no file."""

import pytest

from nnunet_meta import UserError
from nnunet_meta.cli import main
from nnunet_meta.commands.plan import plan
from nnunet_meta.data.conversion.writer import write_dataset
from nnunet_meta.data.synthetic import generate_phantoms
from tests.helpers.support import TINY_RECIPE, build_trainer, hash_directory, run_command


@pytest.fixture
def assert_rejected(nnunet_root):
    def check(line, message):
        before = hash_directory(nnunet_root)
        with pytest.raises(UserError, match=message) as caught:
            main(line.split())
        assert "\n" not in str(caught.value)
        assert hash_directory(nnunet_root) == before

    return check


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run -d 7", "no dataset 7.*Dataset001_Phantoms"),
        ("run -d 1 -c 3d_fullres", "Unknown configuration '3d_fullres'.*Choose from: 2d"),
        ("plan -d 1 --set droput=0.1", "Unknown key 'droput'. Did you mean 'dropout'"),
        ("plan -d 1 --set dropout=1.5", "dropout=1.5: input should be less than 1"),
        ("plan -d 1 --set lr=nan", "lr='nan'"),
        ("plan -d 1 --set lr", "has no value"),
        ("plan -d 1 --set lr=1 lr=2", "gives lr twice"),
        ("plan -d 1 --set optimizer=lion", "optimizer='lion'.*'muon'"),
        ("plan -d 1 --set architecture=vit", "Unknown architecture 'vit'"),
        ("plan -d 1 --set depth=2", "depth=2"),
        ("plan -d 1 --set depth=9", "allows at most 5 stages"),
        ("plan -d 1 --set patch_size=30,30", "Set patch_size=32,32"),
        ("plan -d 1 --set mirror_axes=2", "only the axes 0 and 1"),
        ("plan -d 1 --name a__b", "Invalid name"),
        ("plan -d 1 --name ../a", "Invalid name"),
        ("plan -d 1 --name nnUNetPlans --overwrite", "taken by .*which nnunet-meta did not write"),
        ("plan -d 1 --name dataset --overwrite", "taken by .*which nnunet-meta did not write"),
        ("plan -d 1 --base-plans Mine", "Unknown base plans 'Mine'"),
        ("plan -d 1 --method best", "Unknown method 'best'"),
        ("search -d 1 --sampler grid", "Unknown sampler 'grid'"),
        ("search -d 1 --budget 20", "not a duration"),
        ("search -d 1 --budget 1s", r"too small for preprocessing.*Give --budget \d+"),
        ("search -d 1 --space absent.toml", "Cannot read absent.toml"),
        ("search -d 1 --device cuda", "no such device"),
        ("search -d 1 --workers 0", "workers=0"),
        ("run -d 1 -f 5", "no fold 5"),
        ("run -d 1 --test-fraction 20", "test_fraction=20"),
        ("run -d 1 --test-fraction 0.3", "needs 10 patients"),
        ("status -d 1", "no search named 'MetaPlans'"),
        ("convert nifti . -d 2", "Unknown converter 'nifti'"),
        ("convert msd absent -d 2", "absent does not exist"),
    ],
)
def test_cli_rejects_invalid_option(dataset, assert_rejected, line, message):
    assert_rejected(line, message)


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ("lr = {low = 1", "not valid TOML"),
        ("", "nothing to search"),
        ("rate = [1, 2]", "Unknown key 'rate'"),
        ("epochs = [1, 2]", "epochs is never searched"),
        ("lr = 0.1", "lr needs choices, or low and high"),
        ("lr = {low = 0.1, high = 0.01}", r"lr: low \(0.1\) is above high"),
        ("dropout = {low = 0, high = 0.5, log = true}", "log range needs a low above 0"),
        ("dropout = {low = 0, high = 2}", "dropout=2"),
        ("pooling = ['max', 'min']", "pooling='min'"),
        ("depth = [4, 9]", "depth=9 cannot be built"),
        ("momentum = {low = 0.8, high = 0.9, when = {optimiser = 'sgd'}}", "Unknown key 'optimiser'"),
    ],
)
def test_search_rejects_invalid_space(dataset, assert_rejected, nnunet_root, space, message):
    (nnunet_root / "space.toml").write_text(space)
    assert_rejected(f"search -d 1 --space {nnunet_root / 'space.toml'}", message)


@pytest.mark.parametrize("variable", ["nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results"])
def test_run_rejects_unset_directory_variable(assert_rejected, monkeypatch, variable):
    write_dataset(generate_phantoms(15, 1), 1)
    monkeypatch.delenv(variable)
    assert_rejected("run -d 1", f"{variable} is not set")


def test_run_rejects_too_few_patients_despite_many_cases(assert_rejected):
    write_dataset(generate_phantoms(9, 4), 1, test_fraction=0)
    assert_rejected("run -d 1", "needs 10 patients.*leaves 9 patients")


def test_plan_and_run_reject_taken_name(dataset, assert_rejected):
    build_trainer(plan(1, set=TINY_RECIPE)).run_training()
    assert_rejected("plan -d 1 --set lr=0.1", "'MetaPlans' is taken.*--overwrite")
    assert_rejected("run -d 1 --budget 1h", "'MetaPlans' is taken.*--overwrite")


def test_cli_prints_error_without_traceback():
    assert run_command("nnunet-meta", "status", "-d", 3, succeeds=False).startswith("There is no dataset 3")
    (line,) = run_command("nnunet-meta", "plan", "-d", 3, succeeds=False, cold=True).splitlines()
    assert line.startswith("There is no dataset 3")
