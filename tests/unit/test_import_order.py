import ast

from tests.helpers.paths import REPOSITORY

PLUG_INS = ["architectures", "dataset_conversion", "planners", "trainers"]
# Each layer may import those before it.
LAYERS = """
    exceptions __init__ outputs utils nnunet_compat nnunet_hub samplers io data recipe options
    evaluation preprocessing inference testing training holdout search apps report ensemble workflows
    commands planner cli __main__
""".split()  # noqa: SIM905


def list_imported_layers(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = [f"{getattr(node, 'module', '')}.{alias.name}".strip(".") for alias in node.names]
            yield from (name.split(".")[1] for name in names if name.startswith("nnunet_meta."))


def test_engine_imports_only_lower_layers_and_no_plug_in():
    engine, order = REPOSITORY / "nnunet_meta", LAYERS + PLUG_INS
    upward = [
        f"{path.relative_to(engine)} imports {layer}"
        for path in engine.rglob("*.py")
        for layer in list_imported_layers(path)
        if order.index(layer) > order.index(path.relative_to(engine).parts[0].removesuffix(".py"))
    ]
    assert not upward
