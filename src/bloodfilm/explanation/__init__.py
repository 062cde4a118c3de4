"""Attribution maps for a model's predictions."""
