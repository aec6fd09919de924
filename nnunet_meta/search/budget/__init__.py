"""Cost estimation, and the allocation of a time budget to trials and final trainings."""
