"""Accounts, sessions, and the commands `serve` and `users`."""

import os
import ssl
import subprocess
import time
from datetime import timedelta

import httpx
import pytest
from click.testing import CliRunner
from conftest import run_cli, start_cli
from lab_fixtures import PASSWORD, STAFF

from bloodfilm.app import certificates
from bloodfilm.app.lab_server import choose_host_name
from bloodfilm.cli import group
from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.services.staff import accounts, sessions

pytest_plugins = ["app_fixtures", "lab_fixtures"]
NEW_PASSWORD = "another long phrase"


def run_with_input(text, *arguments):
    return CliRunner().invoke(group, [str(argument) for argument in arguments], input=text, catch_exceptions=False)


def test_first_start_creates_administrator_and_serves_only_https(data_directory, tmp_path):
    arguments = ("serve", tmp_path / "lab", "--host", "127.0.0.1", "--port", 0)
    with start_cli(*arguments, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            process.stdin.write(f"ada\nAda Administrator\n{PASSWORD}\n")
            process.stdin.close()
            url = next(line[line.index("https://") :].strip() for line in process.stdout if "https://" in line)
            (certificate_path,) = data_directory.rglob("*.pem")
            tls_context = ssl.create_default_context(cafile=certificate_path)
            with httpx.Client(verify=tls_context, timeout=90, trust_env=False) as client:
                response = client.post(f"{url}lab/api/sign_in", json={"username": "Ada ", "password": PASSWORD})
                assert {"Secure", "HttpOnly", "SameSite=strict"} <= set(response.headers["set-cookie"].split("; "))
                assert client.get(f"{url}lab/api/list_accounts").json()[0]["role"] == "administrator"
                with pytest.raises(httpx.TransportError):
                    client.get(url.replace("https", "http"))
        finally:
            process.terminate()
        assert certificates.compute_fingerprint(certificate_path) in process.stderr.read()
    stored = b"".join(path.read_bytes() for path in (tmp_path / "lab").rglob("*") if path.is_file())
    assert b"$argon2id$v=19$m=65536" in stored
    for secret in (PASSWORD, "PRIVATE KEY", *response.cookies.values()):
        assert secret.encode() not in stored
    assert os.name == "nt" or certificate_path.stat().st_mode & 0o077 == 0


def test_serve_refuses_to_start_without_password_address_or_valid_certificate(data_directory, tmp_path):
    serve = ("serve", tmp_path / "lab", "--port", 0)
    assert "12 to 200 characters" in run_with_input("ada\nAda\n\n", *serve, "--host", "127.0.0.1").output
    assert "--host" in run_cli(*serve, code=2)
    (tmp_path / "lab.pem").write_text("not a certificate")
    assert "PEM" in run_cli(*serve, "--host", "127.0.0.1", "--certificate", tmp_path / "lab.pem", code=2)


def test_certificate_is_reused_until_it_expires(data_directory, monkeypatch):
    def get_fingerprint():
        return certificates.compute_fingerprint(certificates.ensure_certificate("localhost"))

    fingerprint = get_fingerprint()
    assert get_fingerprint() == fingerprint
    monkeypatch.setattr(certificates, "RENEWAL_MARGIN", timedelta(days=900))
    assert get_fingerprint() != fingerprint


def test_users_commands_apply_to_running_server(empty_lab):
    out = empty_lab.workspace.directory
    assert run_with_input(f"{PASSWORD}\n", "users", "add", out, "Zoë", "--name", "Zoë Example").exit_code == 0
    client = empty_lab.sign_in("zoë")
    run_cli("users", "disable", out, "zoë")
    client.read("get_worklist", 401)
    client.call("sign_in", 409, username="zoë", password=PASSWORD)
    assert run_cli("users", "list", out).split()[-5:] == ["zoë", "Zoë", "Example", "scientist", "disabled"]
    run_cli("users", "enable", out, "zoë")
    client.read("get_worklist", 401)
    run_with_input(f"{NEW_PASSWORD}\n", "users", "password", out, "zoë")
    empty_lab.sign_in("zoë", NEW_PASSWORD)
    assert "only administrator" in run_cli("users", "disable", out, "administrator", code=2)


def test_invalid_account_is_rejected(empty_lab):
    client = empty_lab.sign_in("administrator")
    valid = {"username": "new.colleague", "name": "New Colleague", "role": "scientist", "password": PASSWORD}
    for change, message in (
        ({"username": "SCIENTIST"}, "is taken"),
        ({"username": "a b"}, "no spaces"),
        ({"name": "sam  scientist"}, "add an initial"),
        ({"password": "short"}, "12 to 200"),
        ({"password": "new.colleague"}, "too easy"),
    ):
        assert message in client.call("add_account", 409, **valid | change)["error"]
    client.call("update_account", 409, username="administrator", role="scientist")
    assert len(client.read("list_accounts")) == len(STAFF)


def test_sign_out_and_password_change_end_sessions(empty_lab):
    first, second, third = (empty_lab.sign_in("scientist") for _ in range(3))
    first.call("sign_out")
    first.read("get_worklist", 401)  # with the cookie that it still holds
    second.call("change_password", 409, old_password="mistyped", new_password=NEW_PASSWORD)
    second.call("change_password", old_password=PASSWORD, new_password=NEW_PASSWORD)
    for client in (second, third):
        client.read("get_worklist", 401)
    third.call("sign_in", 409, username="scientist", password=PASSWORD)
    empty_lab.sign_in("scientist", NEW_PASSWORD)


def test_session_expires_when_idle_and_at_max_lifetime(empty_lab, monkeypatch):
    idle, active = empty_lab.sign_in("scientist"), empty_lab.sign_in("scientist")
    start = time.time()
    for elapsed_s in range(1700, sessions.MAX_SESSION_LIFETIME_S + 1700, 1700):
        monkeypatch.setattr(sessions, "time", lambda elapsed_s=elapsed_s: start + elapsed_s)
        idle.read("count_referrals", 200 if elapsed_s < sessions.IDLE_TIMEOUT_S else 401)
        active.call("renew_session", 200 if elapsed_s < sessions.MAX_SESSION_LIFETIME_S else 401)


def test_attempts_are_limited_alike_for_known_and_unknown_usernames(empty_lab):
    client = empty_lab.connect()
    known, unknown = (
        [client.call("sign_in", 409, username=username, password=password) for password in (*"12345", PASSWORD)]
        for username in ("scientist", "nobody")
    )
    assert known == unknown
    assert ["too many" in response["error"] for response in known] == [False] * 5 + [True]
    empty_lab.sign_in("haematologist")
    accounts.set_password(empty_lab.store, "scientist", NEW_PASSWORD)
    empty_lab.sign_in("scientist", NEW_PASSWORD)


def test_role_change_applies_to_open_session(empty_lab):
    client = empty_lab.sign_in("scientist")
    client.read("list_accounts", 403)
    empty_lab.sign_in("administrator").call("update_account", username="scientist", role="administrator")
    client.read("list_accounts")


def test_request_from_other_origin_or_previous_account_page_is_rejected(empty_lab):
    client = empty_lab.sign_in("scientist")
    assert client.post("create_demo", json={}, headers={"origin": "https://127.0.0.1:1"}).status_code == 403
    assert client.post("create_demo", json={}, headers={"bloodfilm-username": "haematologist"}).status_code == 401
    assert not empty_lab.store.specimens.list_all()


@pytest.mark.parametrize("name", ["lab..example", "lab:8443", "https://lab", "lab/films"])
def test_malformed_server_name_is_refused(name):
    with pytest.raises(BloodfilmError, match="must be a host name"):
        choose_host_name("127.0.0.1", name)
    assert [choose_host_name("127.0.0.1", name) for name in ("Lab.example", "::1")] == ["lab.example", "::1"]
