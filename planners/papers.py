"""One planner for each published method. The method's TOML file defines its search space and sampler."""

from nnunet_meta.planner import SearchPlanner


class PSOGAUNetPlanner(SearchPlanner):
    method, default_plans_name = "pso-ga-unet", "PSOGAUNetPlans"


class GAUNet3PlusPlanner(SearchPlanner):
    method, default_plans_name = "ga-unet3plus", "GAUNet3PlusPlans"


class CSOResNetUNetPlanner(SearchPlanner):
    method, default_plans_name = "cso-resnet-unet", "CSOResNetUNetPlans"


class DOGHNNPlanner(SearchPlanner):
    method, default_plans_name = "doghnn", "DOGHNNPlans"


class FTraUNetPlanner(SearchPlanner):
    method, default_plans_name = "ftra-unet", "FTraUNetPlans"
