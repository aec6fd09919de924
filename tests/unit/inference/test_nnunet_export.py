import pytest

from nnunet_meta.inference.nnunet_export import list_custom_keys
from nnunet_meta.recipe.schema import Recipe


@pytest.mark.parametrize(
    ("keys", "dimensions", "expected"),
    [
        ({"architecture": "resenc", "norm": "batch", "upsampling": "transposed", "loss": "dice"}, 2, []),
        ({"architecture": "unet3plus"}, 2, ["architecture=unet3plus"]),
        ({"upsampling": ["transposed", "interpolation"]}, 3, ["upsampling=transposed,interpolation"]),
        ({"spacing": [1, 1, 1], "median": 0}, 3, []),
        ({"spacing": [1, 1]}, 2, ["spacing=1.0,1.0"]),
    ],
)
def test_list_custom_keys_finds_settings_that_nnunet_lacks(keys, dimensions, expected):
    assert list_custom_keys(Recipe.parse(keys, "test"), dimensions) == expected
