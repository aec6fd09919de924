import numpy as np
import pytest
from scipy import ndimage
from sklearn.metrics import roc_auc_score

from nnunet_meta.evaluation.metrics import DISTANCE_METRICS, LOWER_IS_BETTER, compute_auc
from nnunet_meta.evaluation.protocols import PROTOCOLS
from nnunet_meta.evaluation.regions import find_bounding_boxes, label_components
from nnunet_meta.evaluation.surface_distance import extract_in_plane_boundary
from tests.helpers.mask_files import (
    make_blobs,
    make_box,
    make_random_pair,
    score_masks,
)

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


@pytest.mark.parametrize("seed", range(20))
def test_lesion_metrics_use_full_connectivity_and_any_overlap(seed):
    reference, prediction, spacing = make_random_pair(seed)

    def compute_hit_rate(mask, other):
        lesions, count = ndimage.label(mask, np.ones((3,) * mask.ndim))
        return np.mean([other[lesions == index + 1].any() for index in range(count)])

    recall, precision = compute_hit_rate(reference, prediction), compute_hit_rate(prediction, reference)
    result = score_masks(reference, prediction, spacing)
    assert (result["lesion_recall"], result["lesion_precision"]) == pytest.approx((recall, precision))
    assert result["lesion_f1"] * (recall + precision) == pytest.approx(2 * recall * precision)


@pytest.mark.parametrize("seed", range(20))
def test_metrics_are_invariant_to_flips_swaps_and_scale(seed):
    reference, prediction, spacing = make_random_pair(seed)
    result = score_masks(reference, prediction, spacing)
    assert score_masks(np.flip(reference).T, np.flip(prediction).T, spacing[::-1]) == pytest.approx(result)
    swapped, doubled = (
        score_masks(prediction, reference, spacing),
        score_masks(reference, prediction, np.multiply(spacing, 2)),
    )
    for name in ("dice", "iou", "mcc", "nsd", "lesion_f1", *DISTANCE_METRICS):
        assert swapped[name] == pytest.approx(result[name])
    assert swapped["precision"] == result["recall"]
    assert [doubled[name] for name in DISTANCE_METRICS] == pytest.approx(
        [2 * result[name] for name in DISTANCE_METRICS]
    )
    assert score_masks(reference, reference, spacing) == pytest.approx(
        {name: float(name not in LOWER_IS_BETTER) for name in result}
    )


@pytest.mark.parametrize("seed", range(20))
def test_empty_prediction_never_beats_partial_overlap(seed):
    reference, prediction, spacing = make_random_pair(seed)
    prediction.flat[reference.argmax()] = 1
    result, missed = (score_masks(reference, mask, spacing) for mask in (prediction, 0 * prediction))
    for name in result.keys() - {"specificity", "accuracy", "mcc", "avd"}:
        assert missed[name] > result[name] if name in LOWER_IS_BETTER else missed[name] <= result[name], name


def test_empty_masks_get_documented_scores():
    tumor, empty = make_box((2, 4), (2, 4), (2, 4)), make_box(value=0)
    defined = {name: value for name, value in score_masks(empty, empty).items() if value is not None}
    assert defined == {"specificity": 1, "accuracy": 1}
    for protocol in PROTOCOLS.values():
        both = score_masks(empty, empty, protocol=protocol)
        assert both == {name: float(name not in LOWER_IS_BETTER) for name in both}
    for masks in ((tumor, empty), (empty, tumor)):
        result = score_masks(*masks, (3, 1, 1))
        assert [result.pop(name) for name in DISTANCE_METRICS] == pytest.approx([np.linalg.norm([24, 12, 12])] * 3)
        assert result.pop("avd") == 100
        assert result.pop("accuracy") == pytest.approx(1 - 8 / tumor.size)
        assert result.pop("specificity") > 0.99
        assert set(result.values()) == {0}


def test_hd95_detects_distant_component_that_pooling_would_hide():
    reference = make_box((2, 12), (2, 12), (2, 12), shape=(40, 14, 14))
    prediction = reference | make_box((35, 38), (4, 8), (4, 7), shape=reference.shape)
    assert score_masks(reference, prediction)["hd95"] > 20


@pytest.mark.parametrize("seed", range(6))
def test_bounding_boxes_and_in_plane_boundary_match_scipy(seed):
    rng = np.random.default_rng(seed)
    labeled = make_blobs(rng, (6, 9, 11), 0.6) * rng.integers(1, 4, (6, 1, 1)) + 5 * make_blobs(rng, (6, 9, 11), 0.02)
    expected = {
        value + 1: [[s.start for s in result], [s.stop - 1 for s in result]]
        for value, result in enumerate(ndimage.find_objects(labeled))
        if result
    }
    assert {value: bounds.tolist() for value, bounds in find_bounding_boxes(labeled).items()} == expected
    mask = labeled > 0
    assert (
        extract_in_plane_boundary(mask) == mask ^ ndimage.binary_erosion(mask, np.ones((1, 3, 3)), border_value=1)
    ).all()


def test_auc_matches_scikit_learn_with_ties():
    rng = np.random.default_rng(0)
    inside = rng.random(2000) < 0.1
    probability = (rng.random(2000) + 0.3 * inside).round(1)
    assert compute_auc(probability[inside], probability[~inside]) == pytest.approx(roc_auc_score(inside, probability))


def test_label_components_matches_scipy_on_thin_masks():
    rng = np.random.default_rng(0)
    for _ in range(2000):
        mask = rng.random(rng.choice([1, 2, 5, 20], rng.choice([2, 3]))) < rng.random()
        assert label_components(mask)[1] == ndimage.label(mask, np.ones((3,) * mask.ndim))[1]
