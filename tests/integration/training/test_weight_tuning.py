"""The weight tuning of `doghnn` and `ftra-unet`."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from nnunetv2.run.run_training import maybe_load_checkpoint

from nnunet_meta.commands.plan import plan
from nnunet_meta.data.grouping import find_shared_patients
from nnunet_meta.evaluation.dice import average_by_patient, compute_case_dice
from nnunet_meta.nnunet_compat import find_checkpoint
from nnunet_meta.recipe.method import load_method
from nnunet_meta.training.callbacks import weight_tuning
from nnunet_meta.training.callbacks.weight_tuning import MIN_TRIALS, WeightTuning
from nnunet_meta.utils.filesystem import read_json
from tests.helpers.nnunet_commands import run_nnunet_predict
from tests.helpers.shallow_networks import use_shallow_backbones
from tests.helpers.support import (
    TINY_RECIPE,
    build_trainer,
    flatten_weights,
    read_dataset_folds,
    read_final_weights,
    run_search_in_process,
)

KEYS = {**TINY_RECIPE, "seed": 0, "preprocessing": "stock", "optimizer": "muon", "lr": 0.01, "iterations_per_epoch": 8}
NETWORKS = {"doghnn": {"encoder": "resnet18"}, "ftra-unet": {}}
CHECK_PASSES = 2
TUNED_PARAMETERS = {
    "doghnn": {"bias", "branch_weights"},
    "ftra-unet": {"rule_weights", "head_weights", "output_weights"},
}


@pytest.fixture(scope="module", autouse=True)
def shallow_backbones():
    with use_shallow_backbones():
        yield


@pytest.fixture
def _passing_check(monkeypatch):
    monkeypatch.setattr(weight_tuning, "has_gain", lambda _: True)


def build_method_trainer(method, **keys):
    return build_trainer(
        plan(1, method=method, set=KEYS | NETWORKS[method] | keys), trainer=load_method(method).trainer
    )


def copy_weights(trainer):
    return {name: weight.clone() for name, weight in trainer.network.state_dict().items()}


@pytest.mark.usefixtures("_passing_check")
@pytest.mark.parametrize(("method", "kind"), [("doghnn", "2d-regions-ignore"), ("ftra-unet", "2d")])
def test_nnunet_predict_uses_weights_tuned_on_holdout_patients(copy_dataset, tmp_path, method, kind):
    dataset, seen, trained = copy_dataset(kind), set(), {}
    trainer = build_method_trainer(method, epochs=1)
    (tuning,) = trainer.callbacks
    create_loader, tune_weights = trainer.create_loader, tuning.tune_weights
    trainer.create_loader = lambda cases, training: (seen.update(cases), create_loader(cases, training=training))[1]
    tuning.tune_weights = lambda *arguments: (trained.update(copy_weights(trainer)), tune_weights(*arguments))
    trainer.run_training()

    record = read_json(Path(trainer.output_folder, "tuning.json"))
    # Each scored case takes at least four mirrored forward passes, and a step three for each patch.
    scored_count = len(record["dice"]) * len(record["cases"]) + CHECK_PASSES * len(record["check_cases"])
    assert tuning.estimate_train_end_steps(trainer) >= 4 * scored_count / 3 / trainer.batch_size
    assert record["sampler"] == {"doghnn": "pso", "ftra-unet": "ssho"}[method]
    assert seen > set(trainer.do_split()[1])
    assert not find_shared_patients(record["cases"] + record["check_cases"], seen, trainer.patients)
    assert not find_shared_patients(record["cases"], record["check_cases"], trainer.patients)
    assert max(record["dice"]) > record["dice"][0]
    stored = read_final_weights(trainer.output_folder)
    assert {
        name.rpartition(".")[2] for name in stored if not torch.equal(stored[name], trained[name])
    } == TUNED_PARAMETERS[method]

    for image in dataset.raw.glob("imagesTs/*"):
        image.unlink()
    for case in record["cases"]:
        (dataset.raw / "imagesTr" / f"{case}_0000.nii.gz").copy_into(dataset.raw / "imagesTs")
    output_directory = run_nnunet_predict(dataset, tmp_path / "out", type(trainer).__name__, "MetaPlans", "2d")
    dice = {}
    for case in record["cases"]:
        masks = (
            sitk.GetArrayFromImage(sitk.ReadImage(directory / f"{case}.nii.gz"))
            for directory in (dataset.reference_directory, output_directory)
        )
        dice[case] = compute_case_dice(*masks, trainer.label_manager)
    assert average_by_patient(dice, trainer.patients) == pytest.approx(max(record["dice"]), abs=1e-3)


@pytest.mark.usefixtures("_passing_check")
@pytest.mark.parametrize("keys", [{}, {"early_stopping": 5}])
def test_tuning_resumes_after_interruption_and_runs_once(dataset, monkeypatch, keys):
    (uninterrupted := build_method_trainer("ftra-unet", **keys)).run_training()
    shutil.rmtree(uninterrupted.output_folder)
    scored, score_patients = [], weight_tuning._score_patients

    def interrupt_once(trainer, cases, predict):
        scored.append(cases)
        if len(scored) == 20:
            raise KeyboardInterrupt
        return score_patients(trainer, cases, predict)

    monkeypatch.setattr(weight_tuning, "_score_patients", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        build_method_trainer("ftra-unet", **keys).run_training()
    for _ in range(2):
        resumed = build_method_trainer("ftra-unet", **keys)
        maybe_load_checkpoint(resumed, continue_training=True, validation_only=False)
        resumed.train_step = None
        resumed.run_training()
        assert torch.equal(flatten_weights(resumed.network), flatten_weights(uninterrupted.network))
        assert len(scored) == MIN_TRIALS + 1 + CHECK_PASSES


def test_tuning_reverts_gain_not_confirmed_on_check_patients(dataset, monkeypatch):
    trainer, scored = build_method_trainer("ftra-unet", epochs=1), []
    trainer.initialize()
    trained = flatten_weights(trainer.network)

    def reward_change_on_first_cases_only(_trainer, cases, _predict):
        scored.append(cases)
        change = (flatten_weights(trainer.network) - trained).abs().sum().item()
        return {"patient": change if cases == scored[0] else -change}

    monkeypatch.setattr(weight_tuning, "_score_patients", reward_change_on_first_cases_only)
    trainer.callbacks[0].on_train_end(trainer)
    record = read_json(Path(trainer.output_folder, "tuning.json"))
    assert max(record["dice"]) > 0 > record["check"]["difference"]
    assert torch.equal(flatten_weights(trainer.network), trained)


def test_tuning_none_holds_out_no_patient(dataset):
    trainer = build_method_trainer("ftra-unet", epochs=1, tuning="none")
    trainer.run_training()
    assert sorted(trainer.do_split()[0]) == sorted(read_dataset_folds(dataset)[0].train)
    assert find_checkpoint(trainer.output_folder)
    assert not Path(trainer.output_folder, "tuning.json").exists()


def test_branch_offsets_shift_threshold_and_branch_weights(dataset):
    trainer, image = build_method_trainer("doghnn"), torch.randn(1, 1, 32, 32)
    trainer.initialize()
    network, offsets = trainer.network.eval(), trainer.callbacks[0].create_offsets(trainer)
    offsets["branch_weights[0]"].set_offset(np.log(3))
    first, second = (
        decoder(encoder(image), False)[0]
        for encoder, decoder in zip(network.encoders, network.decoder.branches, strict=True)
    )
    offsets["logit[2]"].set_offset(1.5)
    shift = torch.tensor([0, 0, 1.5]).view(3, 1, 1)
    torch.testing.assert_close(network(image)[0], 0.75 * first + 0.25 * second + shift)


@pytest.mark.parametrize(("keys", "spare_bytes", "pass_count"), [({}, 2**20, 1), ({"branches": "resnet"}, 0, 3)])
def test_branch_logit_cache_predicts_case_once_if_memory_allows(dataset, monkeypatch, keys, spare_bytes, pass_count):
    monkeypatch.setattr("nnunet_meta.training.data.memory_budget.get_spare_bytes", lambda _: spare_bytes)
    trainer, case, seen = build_method_trainer("doghnn", **keys), read_dataset_folds(dataset)[0].val[0], []
    trainer.initialize()
    trainer.configure_rotation_dummyDA_mirroring_and_inital_patch_size()
    trainer.set_deep_supervision_enabled(False)
    (tuning,) = trainer.callbacks
    predict_cached, offsets = tuning.create_case_predictor(trainer), tuning.create_offsets(trainer)
    predict = trainer.create_case_predictor(trainer.network)
    for value in (0.5, -1, 2):
        for number, offset in enumerate(offsets.values(), 1):
            offset.set_offset(value / number)
        with trainer.network.encoders[0].register_forward_hook(lambda *_: seen.append(1)):
            logits = predict_cached(case)
        expected = predict(case).float()
        torch.testing.assert_close(logits, expected, rtol=0, atol=0.01 * expected.abs().max().item())
    assert len(seen) == pass_count


@pytest.mark.parametrize(
    ("method", "keys", "kinds"),
    [("doghnn", {"branches": "resnet"}, {"logit"}), ("ftra-unet", {"fuzzy": "none"}, {"head_weights"})],
)
def test_create_offsets_covers_only_existing_parameters(dataset, method, keys, kinds):
    trainer = build_method_trainer(method, **keys)
    trainer.initialize()
    assert {name.partition("[")[0] for name in trainer.callbacks[0].create_offsets(trainer)} == kinds


def test_search_tunes_final_training_but_no_trial(dataset, tmp_path, monkeypatch):
    tuned = []
    monkeypatch.setattr(
        WeightTuning, "tune_weights", lambda _, trainer, _cases: tuned.append(trainer.plans_manager.plans_name)
    )
    (space := tmp_path / "space.toml").write_text("heads = [2, 4]")
    run_search_in_process(method="ftra-unet", space=space, trials=3)
    assert tuned == ["MetaPlans"]
