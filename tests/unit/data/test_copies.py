import numpy as np
import pytest

from nnunet_meta.data.copies import find_copies
from nnunet_meta.data.source import read_scan
from nnunet_meta.data.thumbnails import compute_thumbnail
from tests.helpers.near_copies import EDITS, generate_image
from tests.helpers.paths import require_real_data


def group_images(images):
    return find_copies({name: compute_thumbnail(image) for name, image in images.items()})


@pytest.mark.parametrize("shape", [(96, 80), (40, 64, 56)])
def test_find_copies_groups_each_edit_with_its_original_only(shape):
    rng, edits = np.random.default_rng(0), [name for name in EDITS if name != "crop 20%"]
    images = {name: generate_image(seed, shape) for seed, name in enumerate([*edits, "single", "other"])}
    images |= {f"{name} copy": EDITS[name](images[name], rng) for name in edits}
    assert group_images(images) == sorted([name, f"{name} copy"] for name in edits)


def test_find_copies_joins_groups_larger_than_the_candidate_count():
    rng, images = np.random.default_rng(0), {f"other{seed}": generate_image(seed) for seed in range(1, 30)}
    views = [generate_image(0), generate_image(0)[6:, :-5]]
    repeats = {f"copy{index:02}": views[index % 2] + rng.normal(0, 0.1, views[index % 2].shape) for index in range(14)}
    assert group_images(images | repeats) == [sorted(repeats)]


def test_find_copies_ignores_images_without_texture():
    images = {f"blank{index}": np.zeros((20, 20)) for index in range(2)} | {"nan": np.full((9, 9), np.nan)}
    images |= {f"square{index}": np.pad(np.ones((8, 8)), (index, 12 - index)) for index in range(2, 6)}
    assert group_images(images) == []


def test_find_copies_on_real_ultrasound():
    paths = sorted((require_real_data("suite") / "Dataset104_FetalHead" / "imagesTr").iterdir())[:100]
    images = {path.name: read_scan(path).voxels.squeeze() for path in paths}
    rng, edited = np.random.default_rng(0), list(images)[:5]
    images |= {f"{name} copy": EDITS["annotation"](EDITS["crop 10%"](images[name], rng), rng) for name in edited}
    assert group_images(images) == [[name, f"{name} copy"] for name in edited]
