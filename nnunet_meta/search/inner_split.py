"""The split of fold 0's training cases on which candidates train and are scored."""

from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_meta.data.dataset import Dataset
from nnunet_meta.data.label_coverage import LabelCoverage
from nnunet_meta.data.raw_files import list_training_files
from nnunet_meta.data.splits import Fold
from nnunet_meta.evaluation.labels import LabelSchema
from nnunet_meta.recipe.resolver import BasePlans

INNER_VALIDATION_FRACTION = 0.2


def build_label_coverage(dataset: Dataset, base: BasePlans) -> LabelCoverage:
    """Read nnU-Net's copies of the masks, or the raw masks before the first preprocessing."""
    reader = PlansManager(base.plans).image_reader_writer_class()
    raw_files = {} if dataset.reference_directory.is_dir() else list_training_files(dataset)
    suffix = base.dataset_json["file_ending"]
    return LabelCoverage(
        LabelSchema.from_dataset_json(base.dataset_json, dataset.name).regions,
        lambda case: reader.read_seg(
            raw_files[case]["label"] if raw_files else str(dataset.reference_directory / (case + suffix))
        )[0],
    )


def find_missing_labels(
    coverage: LabelCoverage, fold: Fold, inner: Fold, first_rung_case_count: int
) -> dict[str, list[str]]:
    """Map a description of each split to the labels that it lacks."""
    splits = {
        "the cases on which candidates train": inner.train,
        "the cases that score the first rung": inner.val[:first_rung_case_count],
        "fold 0's training cases": fold.train,
        "fold 0's validation cases": fold.val,
    }
    return {name: sorted(labels) for name, cases in splits.items() if (labels := coverage.find_missing_labels(cases))}
