"""Tunes nnU-Net v2 within a time budget. Each command's function is in `nnunet_meta.commands`."""

from pkgutil import extend_path

from nnunet_meta.exceptions import UserError

# From the repository's root this directory shadows an installed copy, which holds the plug-in packages.
__path__ = extend_path(__path__, __name__)

__all__ = ["UserError"]
