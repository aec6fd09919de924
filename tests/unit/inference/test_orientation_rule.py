from pathlib import Path

import numpy as np
import pytest

from nnunet_meta.inference.orientation import OrientationRule, Volume


@pytest.mark.parametrize(
    ("shape", "spacing", "expected"),
    [
        ((8, 8, 8), (1, 1, 1), "LPS"),
        ((8, 8, 4), (1, 1, 5), "PIL"),
        ((8, 4, 8), (1, 5, 1), "LPS"),
        ((8, 1, 8), (1, 1, 1), "RSA"),
    ],
)
def test_target_orientation_keeps_the_slice_axis(shape, spacing, expected):
    rule = OrientationRule(Path("model"), "SimpleITKIO", 0, ["LPS", "PIL"])
    volume = Volume(np.zeros((1, *shape)), spacing, "RAS")
    assert {rule.select_target(volume.reorient(code)) for code in ("RAS", "ASL", "IRP")} == {expected}
