"""Fixtures for tests of `bloodfilm serve`: a server on loopback, and its staff. PYTEST_DONT_REWRITE"""

import shutil
import ssl
import threading
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import httpx
import pytest
from argon2 import PasswordHasher, profiles

from bloodfilm.app.certificates import ensure_certificate
from bloodfilm.app.lab_server import open_lab_server
from bloodfilm.app.workspace import Workspace
from bloodfilm.domain.accounts import Role
from bloodfilm.services.staff import accounts

PASSWORD = "oil lens tail stain"
STAFF = {
    "scientist": ("Sam Scientist", Role.SCIENTIST),
    "haematologist": ("Hana Haematologist", Role.HAEMATOLOGIST),
    "administrator": ("Ada Administrator", Role.ADMINISTRATOR),
}


class ApiClient(httpx.Client):
    def call(self, route, status=200, **body):
        response = self.post(route, json=body)
        assert response.status_code == status, response.text
        return response.json()

    def read(self, route, status=200, **query):
        response = self.get(route, params=query)
        assert response.status_code == status, response.text
        return response.json()


@dataclass
class Lab:
    workspace: Workspace
    routes: list
    tls_context: ssl.SSLContext
    cleanup: ExitStack = field(default_factory=ExitStack)

    @property
    def store(self):
        return self.workspace.store

    def get_id(self, name):
        return self.store.specimens.find_by_name(name).id

    def connect(self, headers=None):
        base_url = f"{self.workspace.public_url}/lab/api/"
        client = ApiClient(base_url=base_url, headers=headers, verify=self.tls_context, timeout=90, trust_env=False)
        return self.cleanup.enter_context(client)

    def sign_in(self, username, password=PASSWORD):
        client = self.connect()
        client.call("sign_in", username=username, password=password)
        return client

    def connect_phone(self, client, name):
        url = client.call("create_phone_link", specimen=self.get_id(name))["url"]
        return self.connect({"bloodfilm-link": url.partition("#")[2]})


@pytest.fixture
def cheap_hashing(monkeypatch):
    monkeypatch.setattr(accounts, "PASSWORD_HASHER", PasswordHasher.from_parameters(profiles.CHEAPEST))


@contextmanager
def serve_lab(output_directory):
    """Serve a workspace with an account for each role, from a thread of this process."""
    certificate_path = ensure_certificate("127.0.0.1")
    with (
        Workspace(output_directory, create=True) as workspace,
        open_lab_server(workspace, "127.0.0.1", 0, "127.0.0.1", certificate_path) as server,
    ):
        for username, (name, role) in STAFF.items():
            accounts.add_account(workspace.store, username, name, role, PASSWORD)
        thread = threading.Thread(target=server.run, args=([server.listener],))
        thread.start()
        lab = Lab(workspace, server.config.app.routes, ssl.create_default_context(cafile=certificate_path))
        try:
            with lab.cleanup:
                yield lab
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture
def empty_lab(cheap_hashing, data_directory, tmp_path):
    with serve_lab(tmp_path / "workspace") as lab:
        yield lab


@pytest.fixture
def lab(cheap_hashing, data_directory, two_patients, tmp_path):
    with serve_lab(shutil.copytree(two_patients, tmp_path / "workspace")) as lab:
        yield lab
