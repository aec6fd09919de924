"""Times `survival` against SimpleITK, scikit-image and scikit-learn, on synthetic cases of BraTS's size.

taskset -c 0 python -m benchmarks apps.survival_speed features
taskset -c 0 python -m benchmarks apps.survival_speed fit [--patients N]
"""

import warnings
from argparse import ArgumentParser, Namespace
from functools import partial

import numpy as np
import SimpleITK as sitk
from scipy.ndimage import zoom
from scipy.stats import loguniform, randint
from skimage.measure import marching_cubes, mesh_surface_area, regionprops
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_selection import SelectKBest
from sklearn.impute import SimpleImputer
from sklearn.model_selection import RandomizedSearchCV, cross_val_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from benchmarks.common.harness import Harness, print_timings, run_command, use_temporary_directories
from nnunet_meta.apps.survival.cross_validation import OUTER_FOLD_COUNT, run_nested_cv
from nnunet_meta.apps.survival.features import FeatureSchema, extract_image_features
from nnunet_meta.apps.survival.learners import MAX_NETWORK_ITERATIONS, TREE_COUNT
from nnunet_meta.apps.survival.results import TuningConfig
from nnunet_meta.apps.survival.tuning import INNER_FOLD_COUNT
from nnunet_meta.data.brats_editions import REGIONS
from nnunet_meta.data.conversion.writer import write_dataset
from nnunet_meta.data.source import Case, Scan, Source

CHANNELS, LABELS, TRIAL_COUNT = ["T1", "T1ce", "T2", "FLAIR"], {"background": 0, **REGIONS}, 12
SCHEMA = FeatureSchema.from_dataset_json({"channel_names": dict(enumerate(CHANNELS)), "labels": LABELS}, "benchmark")


def generate_case(radius):
    rng, (z, y, x) = np.random.default_rng(radius), np.ogrid[-77:78, -120:120, -120:120]
    brain = (z / 65) ** 2 + (y / 85) ** 2 + (x / 68) ** 2 < 1
    depth = np.sqrt(z**2 + (y - 15) ** 2 + (x - 10) ** 2) / radius + zoom(rng.normal(0, 0.15, (31, 48, 48)), 5, order=1)
    mask = np.select([depth < 0.4, depth < 0.65, depth < 1], [2, 3, 1]).astype(np.uint8)
    images = [(rng.integers(200, 600, brain.shape) * brain).astype(np.int16) for _ in CHANNELS]
    return Scan.spaced(mask, (1, 1, 1)), [Scan.spaced(image, (1, 1, 1)) for image in images]


def crop_and_standardize(mask, channels):
    """The peers get the same crop, and z-scores of it."""
    crop, brains = regionprops(np.sign(mask.voxels))[0].slice, [scan.voxels[scan.voxels != 0] for scan in channels]
    images = [(scan.voxels[crop] - brain.mean()) / brain.std() for scan, brain in zip(channels, brains, strict=True)]
    return [np.isin(mask.voxels[crop], values).view(np.uint8) for values in SCHEMA.regions.values()], images


def extract_with_simpleitk(mask, channels):
    regions, images = ([*map(sitk.GetImageFromArray, arrays)] for arrays in crop_and_standardize(mask, channels))
    for region in regions:
        sitk.LabelShapeStatisticsImageFilter().Execute(region)
        for image in images:
            sitk.LabelStatisticsImageFilter().Execute(image, region)


def extract_with_skimage(mask, channels):
    (regions, images), features = crop_and_standardize(mask, channels), []
    for region in regions:
        (row,) = regionprops(region, np.stack(images, axis=-1))
        features += row.area, row.centroid, row.inertia_tensor_eigvals, row.intensity_mean, row.intensity_std
        features.append(mesh_surface_area(*marching_cubes(np.pad(region, 1), 0.5)[:2]))
    return features


def time_features(harness):
    for radius in (15, 30, 45):
        mask, channels = generate_case(radius)
        sides = {
            "nnunet-meta": partial(extract_image_features, mask, channels, SCHEMA, "mask"),
            "SimpleITK": partial(extract_with_simpleitk, mask, channels),
            "scikit-image": partial(extract_with_skimage, mask, channels),
        }
        seconds = harness.time_interleaved({"radius": radius}, sides, 3)
        print_timings(f"{np.count_nonzero(mask.voxels) / 1000:.0f} ml", seconds)
    with use_temporary_directories() as root:
        loaders = [partial(Case, f"case{number}", str(number), channels, mask) for number in range(10)]
        write_dataset(Source("Large", CHANNELS, LABELS, loaders), 1)
        command = partial(run_command, "nnunet-meta", "survival", "features", "-d", 1, "-o", root / "features.csv")
        print_timings("10 cases", harness.time_interleaved({"cases": 10}, {"command": command}, 1))


def fit_with_sklearn(x, y):
    """Use the same folds, trials and model sizes, without the vote."""
    svm = CalibratedClassifierCV(SVC(), cv=2, ensemble=False)
    network = MLPClassifier([8], "tanh", solver="lbfgs", max_iter=MAX_NETWORK_ITERATIONS)
    for model, space in (
        (RandomForestClassifier(TREE_COUNT), {"max_depth": randint(2, 9), "min_samples_leaf": randint(1, 11)}),
        (svm, {"estimator__C": loguniform(0.1, 30)}),
        (KNeighborsClassifier(), {"n_neighbors": randint(3, len(y) // 5)}),
        (network, {"alpha": loguniform(0.1, 10)}),
    ):
        steps = [("impute", SimpleImputer(strategy="median")), ("scale", StandardScaler()), ("select", SelectKBest())]
        space = {"select__k": [2, 3, 4, 6, 8, 11, 16, 23, 32]} | {f"model__{key}": space[key] for key in space}
        search = RandomizedSearchCV(
            Pipeline([*steps, ("model", model)]), space, n_iter=TRIAL_COUNT, cv=INNER_FOLD_COUNT, scoring="neg_log_loss"
        )
        with warnings.catch_warnings(action="ignore"):
            accuracy = cross_val_score(search, x, y, cv=OUTER_FOLD_COUNT, scoring="accuracy").mean()
            search.fit(x, y)
        print(f"  {type(model).__name__} {accuracy:.3f}")


def fit_with_nnunet_meta(x, y):
    predictions = run_nested_cv(x, y, TuningConfig(sampler="auto", trials=TRIAL_COUNT, seed=0)).predictions
    print(" ", *(f"{name} {np.mean(classes == y):.3f}" for name, classes in predictions.items()))


def time_fit(patient_count, harness):
    """Age and four of 158 other features carry a weak signal."""
    rng, y = np.random.default_rng(7), np.arange(patient_count) % 3
    x = rng.normal(size=(len(y), 159)) + np.outer(y, np.arange(159) < 5) / 2
    sides = {"nnunet-meta": partial(fit_with_nnunet_meta, x, y), "scikit-learn": partial(fit_with_sklearn, x, y)}
    print_timings("fit", harness.time_interleaved({"patients": patient_count}, sides, 1))


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("task", choices=["features", "fit"])
    parser.add_argument("--patients", type=int, default=190, help="for fit")


def run_benchmark(options: Namespace, harness: Harness) -> None:
    if options.task == "features":
        time_features(harness)
    else:
        time_fit(options.patients, harness)
