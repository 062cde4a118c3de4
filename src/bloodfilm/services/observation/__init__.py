"""Observing one image: slow, parallel and resumable."""
