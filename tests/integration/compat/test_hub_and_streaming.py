"""`nnUNetv2_hub package` and `nnUNetv2_predict_streaming` on this package's models, offline."""

import shlex

import numpy as np
import pytest
import SimpleITK as sitk

from nnunet_meta.cli import main
from nnunet_meta.commands.export import export
from nnunet_meta.commands.predict import predict
from nnunet_meta.data.dataset import RESULTS_VARIABLE, get_root_directory
from nnunet_meta.nnunet_compat import FINGERPRINT_FILE, is_release_28
from nnunet_meta.utils.filesystem import read_json, write_json
from tests.helpers.nnunet_commands import run_nnunet_command
from tests.helpers.synthetic_models import DATASET, SMALL_RECIPE, edit_model, make_channels, write_case, write_model

pytestmark = pytest.mark.skipif(is_release_28(), reason="both commands are new in nnU-Net 2.9")


def write_hub_model(**keys):
    model = write_model(get_root_directory(RESULTS_VARIABLE), (16, 16), 1, {**SMALL_RECIPE, **keys}, steps=2)
    edit_model(model, plans={"image_reader_writer": "SimpleITKIOWithReorient"})
    (model / "fold_0").rename(model / "fold_all")
    write_json(model / FINGERPRINT_FILE, {})
    return model


def package_model(model, directory, **hub_metadata):
    """Answers the templates as a user would, and returns the card."""
    import yaml

    arguments = ("package", "-d", 999, "-o", directory, "--variants", model.name, "--fold-all-only", "--device", "cpu")
    with pytest.raises(SystemExit):
        run_nnunet_command("nnUNetv2_hub", *arguments, "--keep-fp32")
    for name, changes in (("dataset.yaml", {"imaging_modality": {"0": "MRI"}}), ("hub.yaml", hub_metadata)):
        completed = yaml.safe_load((directory / name).read_text().replace("TODO", "answer"))
        (directory / name).write_text(yaml.safe_dump(completed | changes))
    run_nnunet_command("nnUNetv2_hub", *arguments, "--keep-fp32")
    return (directory / "README.md").read_text()


def test_hub_card_names_network_and_working_command(tmp_path, monkeypatch):
    model, package = write_hub_model(pooling="max"), tmp_path / "package"
    card = package_model(model, package)
    assert "PlainUNet (nnunet-meta)" in card
    assert "Install the Python package nnunet-meta" in card
    for unexpected in ("needs_recipe_trainer", "nnU-Net default", "nnUNet_extTrainer", "\nnnUNetv2_hub predict"):
        assert unexpected not in card
    assert read_json(package / "model_info.json")["variants"][model.name]["network"] == "PlainUNet"

    [command] = [line for line in card.splitlines() if line.startswith("nnunet-meta predict")]
    write_case(package / "scans", "a", make_channels("RAS"))
    monkeypatch.chdir(package)
    assert not main(shlex.split(command)[1:])
    assert (package / "masks/a.nii.gz").is_file()


def test_hub_rejects_plugin_trainer_declared_as_builtin(tmp_path, capsys):
    from nnunetv2.hub.package import PackagingError

    model = write_hub_model()
    with pytest.raises(SystemExit):
        package_model(model, tmp_path / "undeclared", external_trainer=None)
    assert "needs external_trainer" in capsys.readouterr().out
    with pytest.raises(PackagingError, match="not a trainer that is part of nnU-Net"):
        package_model(model, tmp_path / "mapped", inference_trainer={"nnUNetTrainerMeta": "nnUNetTrainerMeta"})


def test_hub_client_accepts_package_of_exported_model(tmp_path):
    from nnunetv2.hub.client import check_network_classes

    model = write_hub_model(norm="batch")
    exported = model.with_name("nnUNetTrainer__Exported__2d")
    export(exported, model=model, format="nnunet")
    card = package_model(exported, tmp_path / "package")
    assert "U-Net, custom plans `Exported`" in card
    assert "nnunet-meta" not in card
    check_network_classes(read_json(tmp_path / "package" / DATASET / exported.name / "plans.json"))


@pytest.mark.parametrize(("patch", "configuration"), [((16, 16), "2d"), ((16, 16, 16), "3d_fullres")])
def test_streaming_matches_predict(tmp_path, patch, configuration):
    model = write_model(
        get_root_directory(RESULTS_VARIABLE), patch, 1, {**SMALL_RECIPE, "pooling": "max", "median": 3}, steps=5
    )
    edit_model(model, plans={"image_reader_writer": "SimpleITKIOWithReorient"})
    images = tmp_path / "images"
    write_case(images, "a", make_channels("ASL"))
    predict(images, tmp_path / "ours", model=model, mirroring=False)
    flags = ("-d", 999, "-tr", "nnUNetTrainerMeta", "-c", configuration, "-f", 0, "-device", "cpu", "--disable_tta")
    run_nnunet_command(
        "nnUNetv2_predict_streaming", "-i", images, "-o", tmp_path / "streamed", *flags, "-npp", 1, "-nps", 1
    )
    expected, streamed = (sitk.ReadImage(tmp_path / name / "a.nii.gz") for name in ("ours", "streamed"))
    assert streamed.IsSameImageGeometryAs(expected)
    assert len(np.unique(sitk.GetArrayFromImage(expected))) > 1
    assert np.mean(sitk.GetArrayFromImage(streamed != expected)) < 1e-3
