"""Find, outline, type and count the cells of stained blood films."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.domain.version import __version__

if TYPE_CHECKING:
    from bloodfilm.adaptation.api import adapt_to_lab as adapt
    from bloodfilm.annotation.api import annotate
    from bloodfilm.domain.details import Details
    from bloodfilm.evaluation.api import evaluate
    from bloodfilm.explanation.api import explain
    from bloodfilm.inference.model import Model
    from bloodfilm.services.analysis.api import analyze, load
    from bloodfilm.services.analysis.result import Result

__all__ = [
    "BloodfilmError",
    "Details",
    "Model",
    "Result",
    "__version__",
    "adapt",
    "analyze",
    "annotate",
    "evaluate",
    "explain",
    "load",
]
_LAZY_IMPORTS = {
    "Details": "domain.details:Details",
    "Model": "inference.model:Model",
    "Result": "services.analysis.result:Result",
    "adapt": "adaptation.api:adapt_to_lab",
    "analyze": "services.analysis.api:analyze",
    "annotate": "annotation.api:annotate",
    "evaluate": "evaluation.api:evaluate",
    "explain": "explanation.api:explain",
    "load": "services.analysis.api:load",
}


def __getattr__(name: str) -> Any:
    # On first use, so that `bloodfilm --help` and worker processes start quickly.
    if name not in _LAZY_IMPORTS:
        raise AttributeError(f"module 'bloodfilm' has no attribute {name!r}")
    return resolve_name(f"bloodfilm.{_LAZY_IMPORTS[name]}")
