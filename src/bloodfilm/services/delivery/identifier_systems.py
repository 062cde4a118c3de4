"""The FHIR identifier systems of a lab: the same in all of its workspaces, and different from any other lab's."""

import hmac
from contextlib import suppress

from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.interchange.clinical.fhir import UNSET_SYSTEMS, IdentifierSystems, derive_systems
from bloodfilm.io.user_data import load_user_secret
from bloodfilm.store.store import Store


def _load_issuer_id(store: Store) -> str:
    """Derive the id from the user's secret on first use, and store it, so that it moves with the workspace."""
    if not (issuer_id := store.lab.get_issuer_id()):
        issuer_id = hmac.digest(load_user_secret(), b"identifier systems", "sha256").hex()
        with suppress(BloodfilmError):  # a read-only store derives the same id on each call
            store.lab.set_issuer_id(issuer_id)
    return issuer_id


def resolve_systems(store: Store, systems: IdentifierSystems = UNSET_SYSTEMS) -> IdentifierSystems:
    """Fill each unset field of `systems` from the delivery destination, or else with the lab's default."""
    if destination := store.connections.get_settings().destination:
        systems = systems.with_defaults(IdentifierSystems(destination.patient_id_system, destination.accession_system))
    return systems.with_defaults(derive_systems(_load_issuer_id(store)))
