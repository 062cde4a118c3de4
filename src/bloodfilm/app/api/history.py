"""Routes that read and export a film's history."""

import tempfile
from dataclasses import astuple
from pathlib import Path

from starlette.responses import Response

from bloodfilm.app.routing import Routes
from bloodfilm.app.workspace import Workspace
from bloodfilm.reporting.tables import write_csv
from bloodfilm.services.staff.history import HistoryEntry, list_history

routes = Routes()


@routes.get
def get_history(workspace: Workspace, specimen: str) -> list[HistoryEntry]:
    return list_history(workspace.store, specimen)


@routes.get
def export_history(workspace: Workspace, specimen: str) -> Response:
    name = workspace.store.specimens.get(specimen).name
    rows = [(name, *astuple(entry)) for entry in list_history(workspace.store, specimen)]
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "history.csv")
        write_csv(path, ("specimen", "time", "author", "action", "detail"), rows)
        return Response(path.read_bytes(), media_type="text/csv")
