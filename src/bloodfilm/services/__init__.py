"""The services that the command, the Python API and the app call."""
