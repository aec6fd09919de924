"""Published datasets of raster images and masks, as configurations of `pairs`."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from nnunet_meta.data.source import Source

from .converter import PairsConfig, read_pairs

LUNGS_2D = PairsConfig(
    name="Lungs2D",
    images=["2d_images/{case}.tif"],
    masks="2d_masks/{case}.tif",
    channels=["CT"],
    labels=["lung"],
    colors=["grey"],
    groups=r"(?i)ID_\d+",
    reference="Kevin Mader, Finding and Measuring Lungs in CT Data, Kaggle",
    licence="The terms on its Kaggle page",
)
BUSI = PairsConfig(
    name="BUSI",
    images=["{class} ({case}).png"],
    masks="{class} ({case})_mask*.png",
    channels=["ultrasound"],
    labels=["lesion"],
    colors=["grey"],
    reference="Al-Dhabyani et al., Dataset of breast ultrasound images, doi 10.1016/j.dib.2019.104863",
    licence="The terms on its download page",
)
PH2 = PairsConfig(
    name="PH2",
    images=["{case}_Dermoscopic_Image/{case}.bmp"],
    masks="{case}_lesion/{case}_lesion.bmp",
    channels=["R", "G", "B"],
    labels=["lesion"],
    colors=["rgb"],
    reference="Mendonça et al., PH2, a dermoscopic image database for research and benchmarking, EMBC 2013",
    licence="For research and education, by the terms on its download page",
)
ISIC = replace(
    PH2,
    name="ISIC",
    images=["{case}.jpg"],
    masks="{case}_segmentation.png",
    # Its publishers warn that the EXIF tags in the files are unreliable.
    apply_exif=False,
    reference="International Skin Imaging Collaboration; Codella et al., arXiv:1902.03368",
    licence="CC0 for 2016 and 2017, CC BY-NC for 2018",
)


def _read_preset(
    config: PairsConfig, path: Path, *, groups: Path | str | None = None, with_masks: bool = True
) -> Source:
    return read_pairs(replace(config, groups=str(groups)) if groups else config, path, with_masks=with_masks)


read_lungs2d = partial(_read_preset, LUNGS_2D)
read_busi = partial(_read_preset, BUSI)
read_ph2 = partial(_read_preset, PH2)
read_isic = partial(_read_preset, ISIC)
