"""`fuse` rejects invalid members and options, and then changes no file."""

import numpy as np
import pytest
import SimpleITK as sitk

from nnunet_meta import UserError
from nnunet_meta.commands import fuse
from nnunet_meta.utils.filesystem import read_json, write_json
from tests.helpers.support import hash_directory
from tests.helpers.synthetic_members import LABELS, REGIONS, SyntheticCohort, make_noisy_logits

LAST_CASE = "case_004"


@pytest.fixture
def cohort(tmp_path):
    return SyntheticCohort(tmp_path, LABELS, case_count=5)


@pytest.fixture
def members(cohort):
    return [
        cohort.write_member("one", make_noisy_logits(1, 1)),
        cohort.write_member("two", make_noisy_logits(1, 1, seed=1)),
    ]


@pytest.fixture
def fusion(cohort, members):
    fuse.learn(members, reference=cohort.references, trials=2, output=cohort.directory / "fusion.json")
    return cohort.directory / "fusion.json"


def remove_files(*patterns):
    return lambda directory: [path.unlink() for pattern in patterns for path in directory.glob(pattern)]


def change_mask(change):
    def rewrite(directory):
        image = sitk.ReadImage(directory / f"{LAST_CASE}.nii.gz")
        sitk.WriteImage(change(image) or image, directory / f"{LAST_CASE}.nii.gz")

    return rewrite


def change_json(name, **changes):
    return lambda directory: write_json(directory / name, read_json(directory / name) | changes)


def replace_probabilities(array):
    return lambda directory: np.savez_compressed(directory / f"{LAST_CASE}.npz", probabilities=array)


def flip_bit(directory):
    content = bytearray((directory / f"{LAST_CASE}.npz").read_bytes())
    content[len(content) // 2] ^= 1
    (directory / f"{LAST_CASE}.npz").write_bytes(content)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (remove_files(f"{LAST_CASE}.*"), f"cases differ: .*two lacks {LAST_CASE}"),
        (remove_files("*.npz"), "two has no probabilities .*--save_probabilities"),
        (remove_files("plans.json"), "two lacks plans.json"),
        (change_json("dataset.json", **REGIONS), "labels differ: .*two has whole=1,2 core=2"),
        (change_json("dataset.json", labels={"background": 0, "lesion": 2, "core": 1, "ignore": 3}), "labels differ"),
        (change_mask(lambda image: image.SetSpacing((1, 1))), f"geometry of {LAST_CASE} .*two.* has the spacing"),
        (change_mask(lambda image: image.SetOrigin((50, 1))), f"geometry of {LAST_CASE} .*two.* has the origin"),
        (change_mask(lambda image: image[1:]), f"geometry of {LAST_CASE} .*two.* has the shape"),
        (replace_probabilities(np.zeros((3, 1, 20, 24))), f"two.{LAST_CASE}.npz has the shape"),
        (replace_probabilities(np.zeros((2, 1, 24, 20))), f"two.{LAST_CASE}.npz has 2 channels"),
        (replace_probabilities(np.full((3, 1, 24, 20), np.nan)), f"two.{LAST_CASE}.npz contains NaN"),
        (replace_probabilities(np.full((3, 1, 24, 20), None)), f"two.{LAST_CASE}.npz: damaged"),
        (flip_bit, f"two.{LAST_CASE}.npz: damaged"),
    ],
)
def test_fuse_names_an_inconsistent_member_and_writes_nothing(cohort, members, corrupt, message):
    corrupt(members[1])
    before = hash_directory(cohort.directory)
    with pytest.raises(UserError, match=message):
        fuse.apply(members, cohort.directory / "out")
    with pytest.raises(UserError, match=message):
        fuse.learn(members, reference=cohort.references, output=cohort.directory / "fusion.json")
    assert hash_directory(cohort.directory) == before


def test_apply_rejects_predictions_of_other_members(cohort, members, fusion):
    with pytest.raises(UserError, match=r"two was not predicted by one.* one, two, in this order"):
        fuse.apply(members[::-1], cohort.directory / "out", fusion)
    with pytest.raises(UserError, match="has 2 members; -i has 1"):
        fuse.apply(members[:1], cohort.directory / "out", fusion)
    for member in members:
        change_json("dataset.json", **REGIONS)(member)
    with pytest.raises(UserError, match="is for the labels lesion=1 core=2"):
        fuse.apply(members, cohort.directory / "out", fusion)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": 3}, "Upgrade nnunet-meta"),
        ({"thresholds": {"lesion": 0.3}}, "one number for each of lesion, core"),
        ({"thresholds": {"lesion": 30, "core": 0.5}}, "thresholds=.*less than 1"),
        ({"smallest_lesoin": 3}, "Did you mean 'smallest_lesion'"),
        ({"members": [{"name": "one", "weight": 0}]}, "weight above 0"),
    ],
)
def test_apply_names_the_error_in_an_edited_file(cohort, members, fusion, changes, message):
    change_json(fusion.name, **changes)(cohort.directory)
    with pytest.raises(UserError, match=message):
        fuse.apply(members, cohort.directory / "out", fusion)


def test_fuse_replaces_only_its_own_output_and_only_with_overwrite(cohort, members, fusion):
    output = cohort.directory / "out"
    fuse.apply(members, output)
    (output / "notes.txt").write_text("mine")
    before = hash_directory(cohort.directory)
    with pytest.raises(UserError, match=r"already contains case_000.*--overwrite"):
        fuse.apply(members[:1], output)
    with pytest.raises(UserError, match="is the input"):
        fuse.apply(members, members[0], overwrite=True)
    with pytest.raises(UserError, match=r"already contains fusion\.json"):
        fuse.learn(members, output=fusion)
    assert hash_directory(cohort.directory) == before
    fuse.apply(members[:1], output, overwrite=True)
    assert hash_directory(cohort.directory) != before
    assert (output / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": "case"}, "needs 5 validation patients; got 1"),
        ({"sampler": "pso2"}, "Did you mean 'pso'"),
        ({"best": 3}, "either with -i"),
        ({"name": "Other"}, "require --best"),
        ({"reference": None}, "no reference mask for case_000"),
    ],
)
def test_learn_rejects_invalid_options(cohort, members, options, message):
    with pytest.raises(UserError, match=message):
        fuse.learn(members, **{"reference": cohort.references, "output": cohort.directory / "fusion.json", **options})
