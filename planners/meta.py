"""The planner of the `auto` method."""

from nnunet_meta.planner import SearchPlanner


class MetaPlanner(SearchPlanner):
    """Plans as nnU-Net does, then searches a recipe. Its plans are named `MetaPlans`."""

    method = "auto"
