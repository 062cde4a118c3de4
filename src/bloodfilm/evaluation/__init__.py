"""Evaluation of a model against labelled cells."""
