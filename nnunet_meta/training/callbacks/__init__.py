"""Optional behavior of a training. Each callback owns its state."""
