from nnunet_meta.recipe.schema import Recipe, parse_assignments


def test_recipe_string_round_trips_through_parse_assignments():
    recipe = Recipe(filters=(8, 16, 32), lr=3e-5, mirror_axes=(), optimizer="adamw", patch_size=(64, 48))
    assert Recipe.parse(parse_assignments(str(recipe).split()), "test") == recipe


def test_parse_assignments_accepts_case_spaces_and_brackets():
    assignments = ["Optimizer=AdamW", "lr = .003", "filters=[8, 16, 32]", "mirror_axes=1"]
    expected = Recipe(optimizer="adamw", lr=0.003, filters=(8, 16, 32), mirror_axes=(1,))
    assert Recipe.parse(parse_assignments(assignments), "test") == expected
