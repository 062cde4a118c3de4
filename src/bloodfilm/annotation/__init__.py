"""Semi-automatic annotation of a data set, by a model and a person."""
