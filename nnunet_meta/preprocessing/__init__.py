"""Planning, cohort selection and preprocessing: everything between a raw dataset and a training."""
