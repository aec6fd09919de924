import tracemalloc

import numpy as np
import pytest

from nnunet_meta.commands.evaluate import evaluate
from nnunet_meta.evaluation import mask_pair
from nnunet_meta.exceptions import UserError
from nnunet_meta.utils import memory
from tests.helpers.brats_pairs import make_brats_pair
from tests.helpers.mask_files import TUMOR, make_box, write_masks


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(("protocol", "dimension_count"), [(None, 2), (None, 3), ("wmh", 3), ("brats2023", 3)])
def test_removing_empty_planes_changes_no_score(monkeypatch, protocol, dimension_count):
    *masks, spacing, _ = make_brats_pair(7)
    # Gaps of 3 to 40 planes, on both sides of twice the margin.
    masks = np.insert(masks, [8] * 3 + [18] * 9 + [28] * 12, 0, axis=1)
    masks = np.insert(masks, [15] * 10 + [30] * 40, 0, axis=3) % (2 if protocol == "wmh" else 4)
    masks[1, 0, 0, 0] = masks[0, -1, -1, -1] = masks.max()
    masks, spacing = (masks, spacing) if dimension_count == 3 else (masks.max(axis=2), spacing[:2])
    expected = evaluate(*masks, spacing=spacing, protocol=protocol)["mean"]
    monkeypatch.setattr(mask_pair, "MIN_VOXELS_TO_COMPACT", 0)
    actual = evaluate(*masks, spacing=spacing, protocol=protocol)["mean"]
    assert actual == {label: pytest.approx(scores, abs=1e-9) for label, scores in expected.items()}


def test_stray_corner_voxels_need_less_memory_than_one_mask():
    reference = make_box((100, 130), (100, 130), (100, 130), shape=(256, 256, 256))
    prediction = np.roll(reference, 2)
    prediction[0, 0, 0] = prediction[-1, -1, -1] = 1
    expected = evaluate(reference, prediction)
    tracemalloc.start()
    try:
        assert evaluate(reference, prediction) == expected
        assert tracemalloc.get_traced_memory()[1] < reference.nbytes / 4
    finally:
        tracemalloc.stop()
    assert expected["mean"]["1"]["hd"] == pytest.approx(np.linalg.norm([126, 126, 126]))


@pytest.mark.parametrize("suffix", [".nii.gz", ".nrrd"])
def test_exhausted_memory_limit_names_case(monkeypatch, tmp_path, suffix):
    directory = write_masks(tmp_path, {"large": TUMOR}, suffix)
    monkeypatch.setattr(memory, "MIN_CHECKED_BYTES", 0)
    monkeypatch.setattr(memory, "read_memory_limits", lambda: [memory.MemoryLimit(10**9, 100)])
    with pytest.raises(UserError, match=r"Case large .* Out of memory .* fewer cores"):
        evaluate(directory, directory)
