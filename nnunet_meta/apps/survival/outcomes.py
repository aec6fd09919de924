"""BraTS's three survival classes, and the patients whose class is known."""

from collections.abc import Mapping, Sequence

from nnunet_meta.data.clinical import DAYS_PER_MONTH
from nnunet_meta.data.patients import Patients
from nnunet_meta.utils.filesystem import JsonDict

CLASSES = ("short", "mid", "long")
SHORT, MID, LONG = range(len(CLASSES))
MIN_MID_DAYS, MAX_MID_DAYS = 10 * DAYS_PER_MONTH, 15 * DAYS_PER_MONTH


def get_survival_class(metadata: JsonDict) -> int | None:
    """A patient who is censored after 15 months is a long survivor. Earlier censoring leaves the class unknown."""
    if (days := metadata.get("survival_days")) is None:
        return None
    if days > MAX_MID_DAYS:
        return LONG
    if metadata.get("alive") is not False:
        return None
    return SHORT if days < MIN_MID_DAYS else MID


def assign_classes(
    cases: Sequence[str], metadata: Mapping[str, JsonDict], patients: Patients
) -> tuple[dict[str, int], dict[str, list[str]]]:
    """Return the class of each patient's first usable case, and the other cases by their reason for exclusion."""
    classes: dict[str, int] = {}
    excluded: dict[str, list[str]] = {}
    included_patients: set[str] = set()
    for case in cases:
        survival_class, patient = get_survival_class(metadata[case]), patients.get(case, case)
        if survival_class is not None and patient not in included_patients:
            classes[case] = survival_class
            included_patients.add(patient)
        else:
            excluded.setdefault(_get_exclusion_reason(metadata[case]), []).append(case)
    return classes, excluded


def _get_exclusion_reason(metadata: JsonDict) -> str:
    """These strings are keys of the JSON output."""
    if get_survival_class(metadata) is not None:
        return "left out, as a further scan of a patient"
    if metadata.get("alive"):
        return "left out, as alive and not followed past 15 months"
    return f"left out, with no {'vital status' if 'survival_days' in metadata else 'survival time'}"
