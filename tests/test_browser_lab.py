"""A film's way through a lab in Chromium: two accounts and a phone."""

import re
import time

import cv2
import numpy as np
from app_fixtures import CHROMIUM, FILMS, TIMEOUT_MS, click, disconnect_network, wait_until_saved, write_drawn_photos
from lab_fixtures import PASSWORD
from playwright.sync_api import expect
from reviewer import clear_film_obstacles

from bloodfilm.services.delivery.sending import set_destination
from bloodfilm.services.review import signing
from bloodfilm.services.staff import consultation
from bloodfilm.store.connections import Destination, DestinationKind

pytest_plugins = ["app_fixtures", "lab_fixtures"]


def sign_in(page, username):
    page.get_by_label("Username").fill(username)
    page.get_by_label("Password").fill(PASSWORD)
    click(page, "Sign in")
    expect(page.locator("dialog.sign-in")).to_have_count(0)


def submit_dialog(page, opener, values, submit_label):
    click(page, opener)
    for label, value in values.items():
        page.locator("dialog").get_by_label(label).fill(value)
    click(page, submit_label)
    expect(page.locator("dialog")).to_have_count(0)


def scan_qr_code(page):
    click(page, "More")
    click(page, "Photograph with a phone…")
    screenshot = page.get_by_alt_text("QR code").screenshot()
    click(page, "Close")
    pixels = cv2.imdecode(np.frombuffer(screenshot, np.uint8), cv2.IMREAD_GRAYSCALE)
    return cv2.QRCodeDetectorAruco().detectAndDecode(pixels)[0]


def sign_report(page):
    click(page, "Sign…")
    click(page, "Sign this report")


def wait_for_result_statuses(directory, message_count):
    """Return OBR-25 of each delivered message, once there are `message_count`."""
    deadline = time.monotonic() + TIMEOUT_MS / 1000
    while len(paths := sorted(directory.glob("*.hl7"))) < message_count and time.monotonic() < deadline:
        time.sleep(0.1)
    return [re.search(r"^OBR.*", path.read_text(encoding="utf-8"), re.MULTILINE)[0].split("|")[25] for path in paths]


def test_capture_review_refer_countersign_deliver_and_amend(empty_lab, driver, tmp_path):
    lab = empty_lab
    photos = write_drawn_photos(tmp_path / "camera", FILMS["ann"], 700)
    consultation.set_second_signature_codes(lab.store, ["blasts"])
    (inbox := tmp_path / "inbox").mkdir()
    set_destination(lab.store, Destination(DestinationKind.HL7_DIRECTORY, str(inbox)))
    errors = []
    with driver.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu"]) as browser:

        def open_page(**options):
            page = browser.new_page(ignore_https_errors=True, **options)
            page.set_default_timeout(TIMEOUT_MS)
            page.on("pageerror", lambda error: errors.append(error))
            return page

        scientist, haematologist = (open_page(viewport={"width": 1366, "height": 1100}) for _ in range(2))
        phone = open_page(**driver.devices["Pixel 7"] | {"device_scale_factor": 1})
        scientist.goto(lab.workspace.public_url)
        sign_in(scientist, "scientist")
        submit_dialog(
            scientist,
            "Add the first specimen",
            {"Patient name": "Ann Example", "Patient ID": "P1", "Accession": "A-1"},
            "Start",
        )

        # A photo taken without a connection outlives the page and its link.
        phone.goto(scan_qr_code(scientist))
        expect(phone.locator("h1")).to_have_text("Ann Example")
        phone.locator("[type=file]").set_input_files(photos[0])
        expect(phone.locator("#tally b")).to_have_text("4")
        disconnect_network(phone)
        phone.locator("[type=file]").set_input_files(photos[1])
        expect(phone.locator("#notices")).to_contain_text("1 photo waiting")
        second_url = scan_qr_code(scientist)
        phone.context.set_offline(False)
        expect(phone.locator("#notices")).to_contain_text(re.compile("link has ended.*1 photo not sent"))
        phone.goto(second_url)
        expect(phone.locator("#tally b")).to_have_text("8")
        phone.close()

        expect(scientist.locator(".left-to-do")).to_contain_text("Every cell has been seen")
        click(scientist, "More")
        submit_dialog(scientist, "Refer to a haematologist…", {"Your question": "Are these <b>blasts?"}, "Refer")
        haematologist.goto(f"{lab.workspace.public_url}/#/referred")
        sign_in(haematologist, "haematologist")
        expect(haematologist.locator("tbody")).to_contain_text("Are these <b>blasts?")
        haematologist.get_by_role("link", name="Ann Example").click()
        (specimen,) = lab.store.specimens.list_all()
        blast_ids = signing.list_undecided_blasts(lab.workspace.load_conclusion(specimen.id))
        assert blast_ids
        for cell_id in blast_ids:
            haematologist.locator(f"#{cell_id}").click()
            haematologist.locator("#types [data-type=blast]").click()
        wait_until_saved(haematologist)
        submit_dialog(haematologist, "Answer…", {"Your answer": "Yes. Telephone the ward."}, "Answer")
        expect(scientist.locator(".tile.reviewed")).to_have_count(len(blast_ids))
        expect(scientist.locator("#consultation")).to_contain_text("Yes. Telephone the ward.")

        # An ended session hides the patient, and the page carries on after signing in again.
        lab.store.accounts.delete_sessions("scientist")
        expect(scientist.locator(".identity h1")).to_be_hidden()
        sign_in(scientist, "scientist")
        click(scientist, "More")
        call = {"Who was told": "Ward 4", "What they were told": "Blasts are present"}
        submit_dialog(scientist, "Record a telephone call…", call, "Record the call")

        clear_film_obstacles(lab.store, specimen.id)
        scientist.reload()
        sign_report(scientist)
        expect(haematologist.locator("#consultation")).to_contain_text("Sam Scientist signed first")
        assert not list(inbox.iterdir())
        sign_report(haematologist)
        expect(scientist.locator("#signed")).to_contain_text("Signed by Sam Scientist and Hana Haematologist")
        assert wait_for_result_statuses(inbox, 1) == ["F"]

        submit_dialog(haematologist, "Amend…", {"Reason": "Comment added"}, "Open the amendment")
        click(haematologist, "Please repeat the film.")
        sign_report(haematologist)
        expect(scientist.locator("#consultation")).to_contain_text("Hana Haematologist signed first")
        sign_report(scientist)
        expect(scientist.locator("#signed")).to_contain_text("version 2")
        assert wait_for_result_statuses(inbox, 2) == ["F", "C"]

        scientist.get_by_role("link", name="History").click()
        expect(scientist.locator("tbody")).to_contain_text(re.compile("Version 2.*Comment added.*Version 1.*Ward 4"))
        click(scientist, "Sam Scientist")
        click(scientist, "Sign out")
        expect(scientist.get_by_role("heading", name="Sign in to bloodfilm")).to_be_visible()
    assert not errors


def test_administrator_screens_and_live_count_and_retake_hints_on_phone(empty_lab, driver, tmp_path):
    arguments = ["--disable-gpu", "--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]
    with driver.chromium.launch(executable_path=CHROMIUM, args=arguments) as browser:
        page = browser.new_page(ignore_https_errors=True)
        page.set_default_timeout(TIMEOUT_MS)
        page.goto(f"{empty_lab.workspace.public_url}/#/lab/accounts")
        sign_in(page, "administrator")
        values = {"Full name": "New Colleague", "Username": "new", "First password": PASSWORD}
        submit_dialog(page, "Add an account…", values, "Add")
        page.get_by_role("row", name="New Colleague").get_by_role("button", name="Disable").click()
        expect(page.locator("tbody")).to_contain_text("Scientist, disabled")
        page.get_by_role("link", name="Second signature").click()
        page.get_by_label("Blasts", exact=True).check()
        click(page, "Save")
        expect(page.locator("#toast")).to_have_text("Saved.")
        assert consultation.get_second_signature_codes(empty_lab.store) == ["blasts"]

        client = empty_lab.sign_in("scientist")
        (specimen_id,) = client.call("create_specimens", specimens=[{}], details={}, idempotency_key="1")["ids"]
        page.goto(client.call("create_phone_link", specimen=specimen_id)["url"])
        with page.expect_response(re.compile("add_capture_frame")) as frame_response:
            click(page, "Count live")
        with page.expect_response(re.compile("stop_capture_camera")) as stop_response:
            click(page, "Stop the camera")
        assert (frame_response.value.status, stop_response.value.status) == (200, 200)

        # Photos that are sent together each get their hint, until the next photo is taken.
        (specimen_id,) = client.call("create_specimens", specimens=[{}], details={}, idempotency_key="2")["ids"]
        page.goto(client.call("create_phone_link", specimen=specimen_id)["url"])
        expect(page.locator("#notices")).to_contain_text("Check that the slide")
        sharp, blurred = write_drawn_photos(tmp_path, [["neutrophil"]] * 2, 990)
        cv2.imwrite(blurred, cv2.GaussianBlur(cv2.imread(blurred), (0, 0), 11))
        (truncated := tmp_path / "truncated.jpg").write_bytes(sharp.read_bytes()[:300])
        disconnect_network(page)
        for count, path in enumerate([blurred, truncated], 1):
            page.locator("[type=file]").set_input_files(path)
            expect(page.locator("#notices")).to_contain_text(re.compile(f"{count} photos? waiting"))
        page.context.set_offline(False)
        expect(page.locator("#notices")).to_contain_text(re.compile("Photo 1: out of focus.*Last photo: take it again"))
        page.locator("[type=file]").set_input_files(sharp)
        expect(page.locator("#notices")).to_have_text(re.compile("^The last photo is counted"))
