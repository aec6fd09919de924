import json
from pathlib import Path

import numpy as np
import pytest
import surface_distance
from scipy import ndimage

from nnunet_meta.commands.evaluate import evaluate
from nnunet_meta.evaluation.protocols import PROTOCOLS
from nnunet_meta.exceptions import UserError
from tests.helpers.brats_pairs import METRICS_BY_COLUMN, PROTOCOLS_BY_CHALLENGE, make_brats_pair
from tests.helpers.mask_files import TUMOR, make_box, make_random_pair, score_masks

# What the challenge's script gave, by seed, region and column: `expected` of the benchmark `evaluation.brats2023`.
OFFICIAL_SCORES = json.loads(Path(__file__).with_name("brats2023_scores.json").read_text())

# scikit-image and surface-distance use deprecated names of NumPy and SciPy.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.mark.parametrize("seed", range(len(OFFICIAL_SCORES)))
def test_brats2023_matches_official_scores(seed):
    *masks, spacing, challenge = make_brats_pair(seed)
    regions = evaluate(*masks, spacing=spacing, protocol=PROTOCOLS_BY_CHALLENGE[challenge])["cases"]["case"]
    actual = [[scores[metric] for metric in METRICS_BY_COLUMN.values()] for scores in regions.values()]
    np.testing.assert_allclose(actual, OFFICIAL_SCORES[seed], rtol=0, atol=1e-6)


def test_surface_elements_match_surface_distance_library_on_noise():
    # Noise contains each of the 256 configurations of a corner.
    reference, prediction = np.random.default_rng(0).random((2, 14, 15, 30)) < 0.5
    reference[..., 20:], spacing = False, (2.5, 0.7, 1.1)
    distances = surface_distance.compute_surface_distances(reference.T, prediction.T, spacing[::-1])
    scores = score_masks(reference, prediction, spacing, protocol=PROTOCOLS["brats2023"])
    expected = [surface_distance.compute_robust_hausdorff(distances, percent) for percent in (100, 95)]
    expected.append(surface_distance.compute_surface_dice_at_tolerance(distances, 1))
    assert [scores["hd"], scores["hd95"], scores["nsd"]] == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(("length", "expected"), [(50, (1, 0)), (51, (0, 374))])
def test_missed_lesion_counts_only_above_50_mm3(length, expected):
    reference = make_box((1, 2), (1, 2), (0, length), shape=(3, 3, 60), value=3)
    scores = evaluate(reference, 0 * reference, protocol="brats2023")["mean"]["enhancing"]
    assert (scores["lesionwise_dice"], scores["lesionwise_hd95"]) == expected


@pytest.mark.parametrize("seed", range(1, 10, 2))
def test_brats_hd95_pools_both_directions(seed):
    *masks, spacing = make_random_pair(seed)
    first, second = (mask.astype(bool) ^ ndimage.binary_erosion(mask) for mask in masks)
    directed = [
        ndimage.distance_transform_edt(~target, spacing)[source]
        for source, target in ((first, second), (second, first))
    ]
    hd95 = score_masks(*masks, spacing, protocol=PROTOCOLS["brats"])["hd95"]
    assert hd95 == pytest.approx(np.percentile(np.concatenate(directed), 95))


def test_brats_penalty_is_diagonal_of_challenge_grid():
    reference = make_box((2, 4), (2, 4), (2, 4), shape=(155, 240, 240))
    assert score_masks(reference, 0 * reference, protocol=PROTOCOLS["brats"])["hd95"] == pytest.approx(373.128664)


@pytest.mark.parametrize(
    ("masks", "options", "message"),
    [
        (TUMOR, {"metrics": "lesionwise_dice"}, "needs --protocol brats2023"),
        (TUMOR[3], {"protocol": "brats2023"}, "needs 3D masks"),
        (4 * TUMOR, {"protocol": "brats2023"}, "numbering before 2023"),
        ({"BraTS-MET-00001-000": TUMOR}, {"protocol": "brats2023"}, "Pass --protocol brats2023-met."),
        ({"BraTS-GLI-00001-000": TUMOR}, {"protocol": "brats2023-men"}, "Pass --protocol brats2023."),
    ],
)
def test_brats2023_rejects_unsuitable_input(masks, options, message):
    with pytest.raises(UserError, match=message):
        evaluate(masks, masks, **options)
