"""Routes for the lab's calibration."""

from bloodfilm.app.routing import Routes, require
from bloodfilm.app.workspace import Workspace
from bloodfilm.domain.accounts import Permission
from bloodfilm.services.review import calibration
from bloodfilm.services.review.calibration import CalibrationSummary

routes = Routes()


@routes.get
def list_calibrations(workspace: Workspace) -> list[CalibrationSummary]:
    return calibration.list_calibrations(workspace.store)


@routes.post
@require(Permission.CONFIGURE)
def undo_calibration(workspace: Workspace, version: int) -> None:
    calibration.undo_calibration(workspace.store, version)


@routes.post
def use_active_calibration(workspace: Workspace, specimen: str) -> None:
    calibration.use_active_calibration(workspace.store, specimen)
