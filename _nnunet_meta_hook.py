"""Lets nnU-Net's lookup by class name find the classes that entry points register, and patches its model hub.

Every Python start imports this module, so it is outside the package and imports only `sys`
until nnU-Net loads its lookup.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

LOOKUP_MODULE = "nnunetv2.utilities.find_class_by_name"
# Modules of `nnUNetv2_hub`, and the function of `nnunet_meta.nnunet_hub` that patches each.
HUB_PATCHES = {"nnunetv2.hub.metadata": "patch_hub_metadata", "nnunetv2.hub.package": "patch_hub_package"}

# The package that nnU-Net searches, and the entry-point group that extends it.
ENTRY_POINT_GROUPS = {
    "nnunetv2.training.nnUNetTrainer": "nnunet_meta.trainers",
    "nnunetv2.experiment_planning": "nnunet_meta.planners",
    "nnunetv2.preprocessing": "nnunet_meta.preprocessing",
    "nnunetv2.preprocessing.resampling": "nnunet_meta.preprocessing",
}


def install() -> None:
    """Wrap the lookup once nnU-Net imports it. Call it before that import."""
    if not any(isinstance(finder, _LookupFinder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _LookupFinder())


class _LookupFinder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != LOOKUP_MODULE and name not in HUB_PATCHES:
            return None
        from importlib.machinery import PathFinder

        spec = PathFinder.find_spec(name, path, target)
        if spec is not None and spec.loader is not None:
            exec_module = spec.loader.exec_module

            def exec_and_patch(module: ModuleType) -> None:
                exec_module(module)
                if name == LOOKUP_MODULE:
                    _wrap_lookup(module)
                else:
                    from nnunet_meta import nnunet_hub

                    getattr(nnunet_hub, HUB_PATCHES[name])(module)

            spec.loader.exec_module = exec_and_patch  # type: ignore[method-assign]
        return spec


def _wrap_lookup(module: Any) -> None:
    from functools import cache, wraps
    from importlib.metadata import entry_points

    original_lookup = module.recursive_find_python_class
    # nnU-Net looks its resampling up again for every case.
    list_entry_points = cache(entry_points)

    @wraps(original_lookup)
    def find_class(folder: str, class_name: str, current_module: str, *args: Any, **kwargs: Any) -> Any:
        if current_module in ENTRY_POINT_GROUPS:
            for entry_point in list_entry_points(group=ENTRY_POINT_GROUPS[current_module], name=class_name):
                return entry_point.load()
        return original_lookup(folder, class_name, current_module, *args, **kwargs)

    module.recursive_find_python_class = find_class
