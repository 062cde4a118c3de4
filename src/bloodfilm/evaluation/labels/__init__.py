"""Labelled examples from directories, sheets, boxes and reviews."""
