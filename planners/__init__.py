"""The planners for `nnUNetv2_plan_and_preprocess -pl`."""
