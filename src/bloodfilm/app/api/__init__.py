"""The page's HTTP API, with one module for each topic."""

from bloodfilm.app.api import (
    accounts,
    administration,
    assessment,
    calibration,
    capture,
    consultation,
    edits,
    files,
    film,
    history,
    images,
    lab,
    rules,
    sheets,
    worklist,
)

ROUTES = tuple(
    module.routes
    for module in (images, film, edits, assessment, worklist, files, sheets, lab, calibration, rules, administration)
)
SERVE_ROUTES = tuple(module.routes for module in (accounts, capture, consultation, history))  # not in `bloodfilm app`
