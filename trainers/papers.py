"""One trainer for each published method. The recipes are in the method files."""

from nnunet_meta.training.trainer import RecipeTrainer

from .tuning import BranchTuning, FuzzyWeightTuning


class nnUNetTrainerPSOGAUNet(RecipeTrainer):
    method = "pso-ga-unet"


class nnUNetTrainerGAUNet3Plus(RecipeTrainer):
    method = "ga-unet3plus"


class nnUNetTrainerResNetUNet(RecipeTrainer):
    method = "cso-resnet-unet"


class nnUNetTrainerDOGHNN(RecipeTrainer):
    method = "doghnn"
    weight_tuning_class = BranchTuning


class nnUNetTrainerFTraUNet(RecipeTrainer):
    method = "ftra-unet"
    weight_tuning_class = FuzzyWeightTuning
