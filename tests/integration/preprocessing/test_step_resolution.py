import numpy as np
import pytest

from nnunet_meta import UserError
from nnunet_meta.preprocessing.preprocessor import resize_slices
from nnunet_meta.recipe.paper_recipe import apply_method, describe_departures
from nnunet_meta.recipe.resolver import apply_recipe, get_recipe
from nnunet_meta.recipe.schema import Recipe, parse_assignments
from nnunet_meta.recipe.search_space import SearchSpace
from nnunet_meta.testing.plans import build_synthetic_plans

INSIDE = np.pad(np.ones((3, 15, 20), bool), [(0, 0), (3, 3), (5, 5)])


def parse_recipe(text):
    return Recipe.parse(parse_assignments(text.split()), "--set")


def resolve_method(method, patch, keys=""):
    return apply_method(build_synthetic_plans(patch), method, parse_recipe(f"filters=4 {keys}"))


def test_resize_slices_keeps_labels_aligned_with_image():
    mask = INSIDE[None].astype(np.int8)
    for shape in ((3, 50, 41), (3, 10, 13)):
        image, labels = (
            resize_slices(mask.astype(np.float32), shape, is_seg=False),
            resize_slices(mask, shape, is_seg=True),
        )
        assert labels.shape == image.shape == (1, *shape)
        assert (image[labels == 1] > 0.25).all()
        assert (image[labels == 0] < 0.6).all()


def test_each_method_gets_published_size_spacing_and_scaling():
    pso_ga, unet3plus, cso, doghnn = (
        resolve_method(method, (192, 160)) for method in ("pso-ga-unet", "ga-unet3plus", "cso-resnet-unet", "doghnn")
    )
    assert get_recipe(pso_ga).active_steps == {"scaling": "slice", "image_size": [256, 256]}
    assert get_recipe(unet3plus).active_steps == {"image_size": [256, 256]}
    assert get_recipe(cso).active_steps == {"scaling": "case", "edge_filter": 1}
    assert get_recipe(doghnn).active_steps.keys() == {"brain_mask", "zscore", "stretch", "median", "scaling", "spacing"}
    assert pso_ga["patch_size"] == unet3plus["patch_size"] == doghnn["patch_size"] == [256, 256]
    assert (doghnn["spacing"], doghnn["median_image_size_in_voxels"]) == ([0.5, 0.5], [384, 320])
    for configuration in (pso_ga, unet3plus, cso, doghnn):
        assert apply_recipe(configuration, get_recipe(configuration)) == configuration
    assert resolve_method("ftra-unet", (192, 160))["data_identifier"] == "nnUNetPlans_2d"


@pytest.mark.parametrize(
    ("patch", "keys", "reason"),
    [((128, 96), "", "as small as these"), ((32, 32, 32), "", "in 3D"), ((192, 160), "spacing=2,2", "its own grid")],
)
def test_omitted_image_size_is_reported_as_departure(patch, keys, reason):
    configuration = resolve_method("pso-ga-unet", patch, keys)
    assert (get_recipe(configuration).image_size, configuration["patch_size"]) == (None, list(patch))
    assert any("image_size=256,256" in line and reason in line for line in describe_departures(configuration))


def test_data_identifier_depends_only_on_steps():
    changes = ["", "median=none", "median=5", "gaussian=0.5", "zscore=1,99", "brain_mask=off", "preprocessing=stock"]
    directories = [resolve_method("doghnn", (32, 32), keys)["data_identifier"] for keys in changes]
    assert (len(set(directories)), directories[-1]) == (len(changes), "nnUNetPlans_2d")
    assert resolve_method("doghnn", (32, 32), "lr=0.1 median=3 gaussian=none")["data_identifier"] == directories[0]
    respaced = apply_method(build_synthetic_plans((32, 32), (2, 2)), "doghnn", Recipe(filters=4))
    assert respaced["data_identifier"] != directories[0]


def test_formatted_steps_parse_to_same_recipe():
    recipe = parse_recipe("zscore=none stretch=-2.5,4 median=off scaling=None spacing=0.5,0.5 brain_mask=auto")
    assert parse_recipe(str(recipe)) == recipe
    assert recipe.active_steps == {"brain_mask": "auto", "stretch": [-2.5, 4], "spacing": [0.5, 0.5]}


@pytest.mark.parametrize(
    ("patch", "keys", "message"),
    [
        ((32, 32), "median=4", "must be 3, 5, 7 or none"),
        ((32, 32), "zscore=95,2", "as in zscore=2,95"),
        ((32, 32), "image_size=64", "a height and a width"),
        ((32, 32), "image_size=64,64 spacing=1,1", "remove one"),
        ((32, 32), "spacing=0.5", "needs 2 numbers"),
        ((32, 32), "spacing=0.0001,0.0001", "closer to the planned"),
        ((32, 32, 32), "image_size=64,64", "needs -c 2d"),
    ],
)
def test_resolve_rejects_invalid_steps(patch, keys, message):
    with pytest.raises(UserError, match=message):
        build_synthetic_plans(patch).resolve_recipe(parse_recipe(keys))


def test_search_space_rejects_preprocessing_step():
    with pytest.raises(UserError, match="median is never searched"):
        SearchSpace.from_table({"median": [0, 3]}, "space.toml")
