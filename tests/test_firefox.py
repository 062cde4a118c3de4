"""The main journey in Firefox. Playwright cannot drive a stock build, so this uses the Marionette protocol."""

import json
import os
import shutil
import socket
import subprocess
import time

import pytest
from app_fixtures import FILMS, TIMEOUT_MS, write_drawn_photos

from bloodfilm.domain.specimen import Status

pytest_plugins = ["app_fixtures"]
FIREFOX = os.environ.get("FIREFOX") or shutil.which("firefox-esr") or shutil.which("firefox")
pytestmark = pytest.mark.skipif(not FIREFOX and not os.environ.get("CI"), reason="no Firefox; set FIREFOX")
CONTROL = "\ue009"
HOME = "\ue011"
PREFERENCES = {"marionette.port": 0, "dom.ipc.processPrelaunch.enabled": False, "browser.newtab.preload": False}


class Marionette:
    """A client that sends WebDriver commands as length-prefixed JSON."""

    def __init__(self, stream):
        self._stream = stream
        self._receive()  # the handshake
        self.send("NewSession")
        self.send("SetTimeouts", implicit=TIMEOUT_MS)

    def _receive(self):
        length = b""
        while (digit := self._stream.read(1)) not in (b":", b""):
            length += digit
        return json.loads(self._stream.read(int(length)))

    def send(self, command, **parameters):
        message = json.dumps([0, 1, f"WebDriver:{command}", parameters]).encode()
        self._stream.write(b"%d:%s" % (len(message), message))
        self._stream.flush()
        _, _, error, result = self._receive()
        assert not error, error["message"]
        return result

    def find(self, xpath):
        """Wait for the element at `xpath`, and return its id."""
        (element,) = self.send("FindElement", using="xpath", value=xpath)["value"].values()
        return element

    def click(self, xpath):
        self.send("ElementClick", id=self.find(xpath))

    def send_keys(self, xpath, text):
        self.send("ElementSendKeys", id=self.find(xpath), text=text)


@pytest.fixture
def firefox(tmp_path):
    (profile := tmp_path / "profile").mkdir()
    lines = [f"user_pref({json.dumps(name)}, {json.dumps(value)});" for name, value in PREFERENCES.items()]
    (profile / "user.js").write_text("\n".join(lines))
    port = profile / "MarionetteActivePort"
    command = [FIREFOX, "--headless", "--marionette", "--no-remote", "--profile", profile]
    with subprocess.Popen(command, env=os.environ | {"MOZ_HEADLESS_HEIGHT": "1500"}) as browser:
        try:
            while not (port.exists() and port.read_text()):
                assert browser.poll() is None
                time.sleep(0.1)
            with socket.create_connection(("127.0.0.1", int(port.read_text())), 300) as connection:
                yield Marionette(connection.makefile("rwb"))
        finally:
            browser.kill()


def test_photos_to_signed_report_in_firefox(serve_app, firefox, tmp_path):
    app = serve_app(tmp_path / "out")
    firefox.send("Navigate", url=app.url)
    firefox.click("//button[.='Add the first specimen']")
    firefox.send_keys("//input[@name='patient_name']", "Ann Example")
    firefox.send_keys("//input[@name='accession']", "A-1")
    firefox.send_keys(
        "//input[@data-picks='files']", "\n".join(map(str, write_drawn_photos(tmp_path / "card", FILMS["ann"], 700)))
    )
    firefox.click("//button[.='Start']")
    firefox.find("//*[@aria-label='Files'][div[@hidden]]/..//p[.='3 possible blasts to decide']")
    firefox.send_keys("//*[@role='listbox']", f"{HOME}{CONTROL}a")
    firefox.send_keys("//*[@role='listbox']", "b")
    firefox.find("//*[@id='flags']/li[contains(., '3 blasts')]")
    for name in ("neutrophil", "lymphocyte", "monocyte"):
        firefox.click(f"//*[@id='lines']//button[@data-key='{name}']")
        firefox.find("//*[@id='attributes'][not(contains(@class, 'waiting'))]")
    firefox.find("//p[.='Every cell has been seen']")
    firefox.click("//button[.='Sign…']")
    firefox.click("//button[.='Please repeat the film.']")
    firefox.send_keys("//input[@name='name']", "A. Reviewer")
    firefox.click("//button[.='Sign this report'][not(@disabled)]")
    firefox.find("//b[.='Signed by A. Reviewer']")
    conclusion = app.conclude("A-1")
    assert (conclusion.status, conclusion.report.comment) == (Status.SIGNED, "Please repeat the film.")
    assert conclusion.report.differential["blast"].count == 3
