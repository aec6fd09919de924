"""The case names and label values of each edition of BraTS."""

import re

CASE_NAME = re.compile(
    r"BraTS(?P<early>17|18|19)_[A-Z0-9]+(?:_[A-Z0-9]+)?_\d+"
    r"|BraTS(?P<late>20|21)_(?:Training|Validation|Testing)_\d+"
    r"|BraTS20(?P<full>21)_\d+"
    r"|BraTS-[A-Z]{3}-\d+-\d+",
    re.I,
)

# nnU-Net's label values, with which each region is nested in the previous one.
EDEMA, CORE, ENHANCING, CAVITY = 1, 2, 3, 4
REGIONS = {
    "whole tumour": (EDEMA, CORE, ENHANCING),
    "tumour core": (CORE, ENHANCING),
    "enhancing tumour": (ENHANCING,),
}
# The resection cavity of 2024 is part of no other region.
POST_TREATMENT_YEAR, POST_TREATMENT_REGIONS = 2024, REGIONS | {"resection cavity": (CAVITY,)}


def parse_year(name: re.Match[str]) -> int:
    # The visits after treatment are numbered from 100.
    if re.fullmatch(r"BraTS-GLI-\d+-1\d\d", name[0], re.I):
        return POST_TREATMENT_YEAR
    return 2000 + int(name["early"] or name["late"] or name["full"] or 23)


def get_label_mapping(year: int) -> dict[int, int]:
    """From the edition's label values to nnU-Net's."""
    cavity = {4: CAVITY} if year == POST_TREATMENT_YEAR else {}
    return {1: CORE, 2: EDEMA, 3 if year >= 2023 else 4: ENHANCING} | cavity
