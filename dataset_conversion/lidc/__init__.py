"""The converter for LIDC-IDRI."""
