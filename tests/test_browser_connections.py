"""The settings for delivery, the analyser, backups and erasing, with the workspace's workers running."""

from lab_systems import HOST, build_analyser_message, find_free_port, send_block, start_receiver, wait_until
from playwright.sync_api import expect

pytest_plugins = ["app_fixtures"]


def test_administrator_connects_backs_up_and_erases(bench, tab, tmp_path):
    def open_section(name):
        tab.goto(f"{bench.url}#/lab/{name}")

    def save_form():
        tab.get_by_role("button", name="Save").click()
        expect(tab.locator("#toast")).to_have_text("Saved.")

    open_section("analyser")
    tab.get_by_label("Listen for HL7").fill(f"{HOST}:{(port := find_free_port())}")
    tab.get_by_role("button", name="Save").click()
    expect(tab.get_by_role("alert").filter(has_text="IP address of each analyser")).to_be_visible()
    tab.get_by_label("Accept only these senders").fill(HOST)
    save_form()
    assert "MSA|AA" in send_block(port, build_analyser_message("A-200", "P2"))
    assert bench.store.edits.get_details(bench.get_id("bob")).hb == 134

    with start_receiver("mllp") as receiver:
        open_section("delivery")
        tab.get_by_label("Send each signed result to").select_option("mllp")
        tab.get_by_label("Host and port").fill(receiver.destination.address)
        tab.get_by_role("button", name="Send a test message").click()
        expect(tab.locator("#toast")).to_contain_text("was accepted")
        save_form()
        receiver.faults = iter(lambda: "refuse", None)
        bench.sign("ann")
        wait_until(lambda: bench.store.deliveries.list_pending()[0].error)
        tab.get_by_role("link", name="Worklist").click()
        expect(tab.get_by_role("row").filter(has_text="Ann")).to_contain_text("Not delivered: the receiver refused it")
        expect(tab.get_by_role("row").filter(has_text="Bob")).to_contain_text("The analyser gives White count 7.25")
        open_section("delivery")
        expect(tab.get_by_role("cell", name="Unknown patient")).to_be_visible()
        receiver.faults = iter(())
        tab.get_by_role("button", name="Try again now").click()
        expect(tab.get_by_text("No message is waiting.")).to_be_visible()
        assert receiver.list_statuses()[1:] == [("A-100", "F")]

    open_section("backup")
    tab.get_by_label("Back up into this folder").fill(str(tmp_path))
    save_form()
    expect(tab.get_by_text("Last verified backup")).to_be_visible()

    open_section("erase")
    tab.get_by_label("Patient ID", exact=True).fill("p1")
    tab.get_by_role("button", name="Find the films").click()
    expect(tab.get_by_role("dialog")).to_contain_text("Ann Example")
    tab.get_by_label("Type ERASE").fill("ERASE")
    tab.get_by_role("button", name="Erase", exact=True).click()
    expect(tab.get_by_text("Erased.")).to_be_visible()
    expect(tab.get_by_text("details.csv")).to_be_visible()
    assert [row["name"] for row in bench.http.get("get_worklist").json()["rows"]] == ["bob"]


def test_stored_authorization_is_never_returned_or_sent_elsewhere(bench):
    with start_receiver("fhir") as receiver, start_receiver("fhir") as other:
        destination = {"kind": "fhir", "address": receiver.destination.address}
        bench.post("set_destination", destination=destination | {"authorization": "Bearer secret"})
        assert "secret" not in bench.http.get("get_connections").text
        bench.post("send_test_message", destination=destination)
        response = bench.post(
            "send_test_message", 409, destination=destination | {"address": other.destination.address}
        )
        assert "No token" in response["error"]
