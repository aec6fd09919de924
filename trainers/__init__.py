"""The trainers that `nnUNetv2_train -tr` names."""
