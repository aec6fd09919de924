"""Weighted ensembles. To learn or apply one, call `nnunet_meta.commands.fuse`."""
