"""Every route of `bloodfilm serve` against every role, no session and a phone link."""

pytest_plugins = ["app_fixtures", "lab_fixtures"]

ROLES = ("scientist", "haematologist", "administrator")
CALLERS = (*ROLES, "no session", "phone link")
# The routes that exactly these callers may use. Every route must be in one entry.
ROUTES_BY_CALLERS = {
    CALLERS: "sign_in",
    ("phone link",): "add_capture_frame get_capture_status stop_capture_camera upload_capture",
    ("haematologist",): "answer_referral",
    ("administrator",): """
        add_account get_second_signature_settings list_accounts reset_password set_second_signature_codes
        update_account list_erasures
        erase_patient get_connections plan_erasure release_held_deliveries resume_connections retry_deliveries
        send_test_message set_analyser_settings set_backup_schedule set_destination skip_delivery start_backup
    """,
    ("haematologist", "administrator"): """
        activate_model add_class remove_class rename_class revert_model set_profile set_rules start_adaptation
        undo_calibration
        add_finding set_finding_hidden
    """,
    ROLES: """
        list_calibrations use_active_calibration
        accept_attributes add_cell add_frame announce_files apply_sheet assign_photos cancel_analysis change_password
        check_details correct_cells count_referrals create_demo create_phone_link create_specimens describe_cell
        discard_amendment dismiss_missing_files export_history export_results get_closeup get_crop get_film
        get_history get_model_status get_object_image get_objects get_outlines get_overview get_region get_report
        get_rules get_settings get_signed_report get_thumbnail get_validation get_validation_archive
        get_validation_page get_worklist has_original list_classes list_referrals list_report_cells
        list_similar_cells mark_seen merge_specimens open_amendment preview_sheet record_call record_decisions
        refer_specimen remove_specimen rename_specimen renew_session restore_specimen run_validation
        separate_duplicate set_comment set_details set_report_cells sign_out sign_report split_specimen
        split_group start_analysis stop_camera undo_arrangement undo_edit upload_file withdraw_referral
        get_checklist mark_point_infected mark_white_cell_infected review_flag set_evidence set_film_value
    """,
}
ALLOWED_CALLERS = {name: callers for callers, names in ROUTES_BY_CALLERS.items() for name in names.split()}
API_PREFIX = "/lab/api/"


def test_every_route_admits_exactly_its_callers(lab):
    routes = {route.path.removeprefix(API_PREFIX): route for route in lab.routes if route.path.startswith(API_PREFIX)}
    assert routes.keys() == ALLOWED_CALLERS.keys(), "add each new route to ROUTES_BY_CALLERS"
    static_paths = {route.path for route in lab.routes if not route.path.startswith(API_PREFIX)}
    assert {path for path in static_paths if not path.endswith((".js", ".css", ".svg"))} == {"/", "/capture"}

    clients = {role: lab.sign_in(role) for role in ROLES}
    clients |= {"no session": lab.connect(), "phone link": lab.connect_phone(clients["scientist"], "bob")}
    admitted_callers = {}
    for name, route in routes.items():
        method = max(route.methods - {"HEAD"})
        content = b"malformed" if method == "POST" else None  # gets status 400, so an admitted call changes nothing
        statuses = {caller: clients[caller].request(method, name, content=content).status_code for caller in CALLERS}
        assert 500 not in statuses.values(), name
        admitted_callers[name] = tuple(
            caller for caller, status in statuses.items() if status != (401 if caller == "no session" else 403)
        )
    assert admitted_callers == ALLOWED_CALLERS
