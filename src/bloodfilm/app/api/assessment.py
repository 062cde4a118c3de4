"""Routes for a reviewer's film-level statements, and for the lab's checklist."""

from dataclasses import dataclass

from bloodfilm.app.routing import Routes, require
from bloodfilm.app.workspace import Workspace
from bloodfilm.domain.accounts import Permission
from bloodfilm.domain.assessment import FilmField, FlagDecision
from bloodfilm.domain.edits import EditContext
from bloodfilm.domain.findings import Lineage
from bloodfilm.services.conclusion.assessment import list_checklist
from bloodfilm.services.review import assessment

routes = Routes()


@dataclass(frozen=True)
class ChecklistSetting:
    finding: str
    label: str
    lineage: Lineage
    is_optional: bool
    is_hidden: bool


@routes.post
def review_flag(
    workspace: Workspace, specimen: str, code: str, decision: FlagDecision, basis: str, context: EditContext
) -> None:
    assessment.review_flag(workspace.store, specimen, code, decision, basis, context)


@routes.post
def set_film_value(workspace: Workspace, specimen: str, field: FilmField, value: str, context: EditContext) -> None:
    assessment.set_film_value(workspace.store, specimen, field, value, context)


@routes.post
def set_evidence(
    workspace: Workspace, specimen: str, finding: str, item_ids: list[str], is_pinned: bool, context: EditContext
) -> None:
    assessment.set_evidence(workspace.store, specimen, finding, item_ids, is_pinned, context)


@routes.post
def mark_white_cell_infected(workspace: Workspace, specimen: str, cell_id: str, context: EditContext) -> None:
    assessment.mark_white_cell_infected(workspace.store, specimen, cell_id, context)


@routes.post
def mark_point_infected(
    workspace: Workspace, specimen: str, image: int, x: float, y: float, context: EditContext
) -> None:
    assessment.mark_point_infected(workspace.store, specimen, image, (x, y), context)


@routes.get
def get_checklist(workspace: Workspace) -> list[ChecklistSetting]:
    config = workspace.store.lab.get_counting().checklist
    return [
        ChecklistSetting(
            entry.finding,
            entry.label,
            entry.lineage,
            is_optional=assessment.is_optional_finding(entry.finding),
            is_hidden=entry.finding in config.hidden,
        )
        for entry in list_checklist(config)
    ]


@routes.post
@require(Permission.CONFIGURE)
def add_finding(workspace: Workspace, label: str, lineage: Lineage) -> None:
    assessment.add_finding(workspace.store, label, lineage)


@routes.post
@require(Permission.CONFIGURE)
def set_finding_hidden(workspace: Workspace, finding: str, is_hidden: bool) -> None:
    assessment.set_finding_hidden(workspace.store, finding, is_hidden)
