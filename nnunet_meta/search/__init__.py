"""Hyperparameter search. To start one, call `nnunet_meta.commands.search.search`."""

from typing import TYPE_CHECKING

__all__ = ["create_sampler"]

if TYPE_CHECKING:
    from nnunet_meta.samplers import create_sampler
else:

    def __getattr__(name):
        # Lazy, so that `cancel` and `run --help` can import submodules without loading Optuna.
        if name != "create_sampler":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from nnunet_meta.samplers import create_sampler

        return create_sampler
