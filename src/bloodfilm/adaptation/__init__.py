"""Adapting a model to one lab's labelled cells."""
