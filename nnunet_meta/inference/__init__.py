"""In-process prediction and model export. `model.Model` keeps a trained model loaded."""
