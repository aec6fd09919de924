"""The metric definitions of the WMH and BraTS challenges, where they differ from the defaults."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial

from nnunet_meta.evaluation.labels import LabelSchema, collect_label_values
from nnunet_meta.evaluation.lesionwise import PENALTY_MM, LesionCriteria
from nnunet_meta.evaluation.mask_pair import MaskPair
from nnunet_meta.evaluation.metrics import LESIONWISE_METRICS, compute_boundary_metrics
from nnunet_meta.evaluation.surface_distance import extract_in_plane_boundary
from nnunet_meta.evaluation.surface_elements import compute_element_metrics
from nnunet_meta.exceptions import UserError, get_choice


@dataclass(frozen=True)
class ChallengeProtocol:
    name: str | None = None
    adapt_labels: Callable[[LabelSchema], LabelSchema] = lambda labels: labels
    compute_surface_metrics: Callable[[MaskPair, float], dict[str, float]] = compute_boundary_metrics
    empty_mask_distance: float | None = None
    """The distance where one mask is empty. None stands for the image's diagonal."""
    binarizes_predictions: bool = False
    rewards_true_negatives: bool = False
    """Whether two empty masks get perfect scores. Otherwise they are left out of the means."""
    empty_reference_recall: float = 0.0
    """The lesion recall where only the reference is empty."""
    label_hint: str = "Check the masks, and that -d names their dataset."
    lesion_criteria: LesionCriteria | None = None

    @property
    def extra_metrics(self) -> tuple[str, ...]:
        return LESIONWISE_METRICS if self.lesion_criteria else ()

    def check_metrics(self, metrics: Iterable[str]) -> None:
        if undefined := set(LESIONWISE_METRICS).intersection(metrics).difference(self.extra_metrics):
            raise UserError(f"The metric {min(undefined)} needs --protocol brats2023, brats2023-men or brats2023-met.")

    def check_case_names(self, cases: Iterable[str]) -> None:
        """The names of BraTS 2023 contain their challenge, and the challenges' lesion criteria differ."""
        for case in cases if self.lesion_criteria else ():
            if match := re.match(r"brats-(?:gli|ssa|ped|(men|met))-\d", case.lower()):
                expected = f"brats2023-{match[1]}" if match[1] else "brats2023"
                if expected != self.name:
                    raise UserError(f"The challenge of {case} uses other lesion criteria. Pass --protocol {expected}.")


def _adapt_wmh_labels(labels: LabelSchema) -> LabelSchema:
    if collect_label_values(labels.regions) - {1, 2} or labels.ignore not in (None, 2):
        raise UserError("--protocol wmh needs the challenge's labels: 1 for lesions, and 2 for other pathology.")
    name = next((name for name, values in labels.regions.items() if values == (1,)), "1")
    return replace(labels, regions={name: (1,)}, ignore=2, allowed=frozenset({1}))


def _adapt_brats_labels(labels: LabelSchema, default_enhancing: int = 4) -> LabelSchema:
    if any(len(values) > 1 for values in labels.regions.values()):
        return labels
    if not labels.regions:
        edema, necrosis, enhancing = 2, 1, default_enhancing
    else:
        values_by_name = {name.lower(): values[0] for name, values in labels.regions.items()}
        edemas = [value for name, value in values_by_name.items() if re.search(r"edema|^ed$|snfh", name)]
        cores = [
            value for name, value in values_by_name.items() if re.search(r"necro|non.?enh|core|^n(cr|et|etc)\b", name)
        ]
        others = set(values_by_name.values()).difference(edemas, cores)
        if [len(edemas), len(cores), len(others)] != [1, 1, 1]:
            raise UserError(
                f"--protocol brats cannot identify edema, core and enhancing tumor among {', '.join(labels.regions)}. "
                "Name the regions, as in --labels whole=1,2,3 core=1,3 enhancing=3."
            )
        edema, necrosis, enhancing = edemas[0], cores[0], others.pop()
    parts = {"whole": (edema, necrosis, enhancing), "core": (necrosis, enhancing), "enhancing": (enhancing,)}
    regions = {name: tuple(sorted(values)) for name, values in parts.items()}
    return replace(labels, regions=regions, allowed=collect_label_values(regions))


_BRATS_2023 = ChallengeProtocol(
    "brats2023",
    partial(_adapt_brats_labels, default_enhancing=3),
    compute_element_metrics,
    empty_mask_distance=PENALTY_MM,
    rewards_true_negatives=True,
    label_hint="For the numbering before 2023, pass --labels whole=1,2,4 core=1,4 enhancing=4.",
    lesion_criteria=LesionCriteria(dilation_voxels=3, max_ignored_mm3=50),
)
PROTOCOLS = {
    "wmh": ChallengeProtocol(
        "wmh",
        _adapt_wmh_labels,
        partial(compute_boundary_metrics, extract_boundary=extract_in_plane_boundary),
        binarizes_predictions=True,
        rewards_true_negatives=True,
        empty_reference_recall=1.0,
        label_hint="The challenge's references contain 1 for lesions, and 2 for other pathology.",
    ),
    "brats": ChallengeProtocol(
        "brats",
        _adapt_brats_labels,
        partial(compute_boundary_metrics, pools_directions=True),
        rewards_true_negatives=True,
        label_hint="Masks with 3 for enhancing tumor have two numberings. Pass -d, or --labels whole=1,2,3 core=1,3 "
        "enhancing=3 for that of BraTS 2023, or the same with core=2,3 for that of nnU-Net's script.",
    ),
    "brats2023": _BRATS_2023,
    "brats2023-men": replace(_BRATS_2023, name="brats2023-men", lesion_criteria=LesionCriteria(1, 50)),
    "brats2023-met": replace(_BRATS_2023, name="brats2023-met", lesion_criteria=LesionCriteria(1, 2)),
}


def get_protocol(name: str | None) -> ChallengeProtocol:
    return ChallengeProtocol() if name is None else get_choice("protocol", name.lower(), PROTOCOLS)
