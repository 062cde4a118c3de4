"""A workspace that one computer serves cannot be opened from another."""

import time

import pytest
from lab_systems import wait_until

from bloodfilm.app.workspace import Workspace
from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.io import host_lease
from bloodfilm.store.store import Store


def open_on_other_host(directory, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(host_lease.socket, "gethostname", lambda: "other-host")
        Store(directory).database.close()


def test_served_workspace_opens_only_on_its_host_until_closed(tmp_path, monkeypatch):
    with Workspace(tmp_path, create=True):
        path = tmp_path / host_lease.LEASE_NAME
        wait_until(lambda: path.exists() and path.stat().st_size)
        Store(tmp_path).database.close()
        with pytest.raises(BloodfilmError, match="is open on the computer"):
            open_on_other_host(tmp_path, monkeypatch)
    open_on_other_host(tmp_path, monkeypatch)


def test_lease_of_a_crashed_host_expires(tmp_path, monkeypatch):
    Store(tmp_path, create=True).database.close()
    host_lease.renew_host_lease(tmp_path)
    with pytest.raises(BloodfilmError, match="wait 5 minutes"):
        open_on_other_host(tmp_path, monkeypatch)
    monkeypatch.setattr(host_lease, "time", lambda: time.time() + host_lease.LIFETIME_S)
    open_on_other_host(tmp_path, monkeypatch)
