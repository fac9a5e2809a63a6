"""The console of a secured cluster, in headless Chromium."""

import pytest
from playwright.sync_api import expect

from skidway.broker.testing import Cluster
from skidway.client import Admin, Security

SECRET = "sésame, ouvre-toi"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("secured"), brokers=1, secure=True) as cluster:
        yield cluster


def sign_in(page, secret):
    page.get_by_label("User").fill("ann")
    page.get_by_label("Secret").fill(secret)
    page.get_by_label("Secret").press("Enter")


def test_a_user_signs_in_sees_only_what_is_allowed_and_is_signed_out(page, cluster):
    files = cluster.credentials_dir
    security = Security(ca_file=files / "ca.crt", user="admin", secret_file=files / "admin.secret")
    with Admin(cluster.address, security=security) as admin:
        for name in ("mine", "theirs"):
            admin.create_topic(name)
        admin.create_user("ann", secret=SECRET)
        admin.grant("ann", "describe", topic="mine")
        page.goto("/#/topics")
        sign_in(page, "a wrong secret")
        expect(page.get_by_role("alert")).to_have_text("The user name or the secret is wrong.")
        sign_in(page, SECRET)
        expect(page.locator("#topics td:first-child")).to_have_text(["mine"])
        expect(page.locator("header .user")).to_have_text("ann")
        page.get_by_role("link", name="Browse").click()
        expect(page.locator(".notice")).to_contain_text("You may not see these recordsUser 'ann' lacks read on topic")
        page.get_by_role("link", name="Skidway").click()
        expect(page.locator(".notice b")).to_have_text(
            ["Nothing is wrong with what you may see", "You may not see the brokers"]
        )

        stored = page.evaluate("Object.values(localStorage)")
        assert len(stored) == 1 and SECRET not in stored[0]
        headers = {"authorization": f"Session {stored[0]}"}
        ask = "headers => fetch('api/topics', {headers}).then((reply) => reply.status)"
        assert page.evaluate(ask, headers) == 200
        page.get_by_role("button", name="Sign out").click()
        expect(page.get_by_label("Secret")).to_be_visible()
        assert page.evaluate(ask, headers) == 401

        sign_in(page, SECRET)
        expect(page.locator("header .user")).to_have_text("ann")
        admin.alter_user("ann", secret="another secret")
        expect(page.get_by_label("Secret")).to_be_visible()
