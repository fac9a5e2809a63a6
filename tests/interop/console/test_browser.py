"""The console in headless Chromium, against real brokers."""

import shutil
import time

import pytest
from playwright.sync_api import expect, sync_playwright

from skidway.broker.testing import Cluster
from skidway.client import Admin, Consumer, Producer
from tests.waiting import wait_for

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
HTML = "<img src=x onerror=\"document.title='run'\"><script>document.title='run'</script>"
GROUP = "<b>billing</b> #1/2"

pytestmark = [pytest.mark.timeout(400), pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not installed")]
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("console")) as cluster:
        with Admin(cluster.address) as admin, Producer(cluster.address) as producer:
            admin.create_topic("orders", partitions=3, config={"retention.ms": -1})
            for number in range(120):
                producer.send(
                    "orders", f"order {number}", partition=0, timestamp_ms=1_700_000_000_000 + number * 60_000
                )
            producer.send("orders", HTML, key=HTML, headers=[(HTML, HTML.encode())], partition=1)
            producer.send("orders", '{"id":12345678901234567890,"tags":["a"]}', partition=1)
            producer.send("orders", b"\x00\xff\x10", key=b"", partition=1)
        yield cluster


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--no-proxy-server"])


@pytest.fixture
def page(browser, cluster):
    page = browser.new_page(base_url=cluster.nodes[1].console_url)
    errors, requested = [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: "Content Security Policy" in message.text and errors.append(message.text))
    page.on("request", lambda request: requested.append(request.url))
    yield page
    page.close()
    assert errors == []
    assert all(url.startswith(cluster.nodes[1].console_url) for url in requested)


def test_records_are_text_json_or_hex_and_never_markup(page):
    page.goto("/")
    page.get_by_role("link", name="orders").click()
    page.get_by_role("link", name="Browse records").click()
    page.get_by_label("Partition").select_option("1")
    rows = page.locator(".records tbody tr")
    expect(rows).to_have_count(3)
    assert rows.nth(0).locator("pre").all_text_contents() == [HTML, f"{HTML}: {HTML}", HTML]
    assert rows.nth(1).locator("pre").text_content() == '{\n  "id": 12345678901234567890,\n  "tags": [\n    "a"\n  ]\n}'
    expect(rows.nth(2)).to_contain_text("00 ff 10")
    assert [rows.nth(n).locator(".tag").first.text_content() for n in (1, 2)] == ["null", "empty"]
    assert page.locator("main img, main script").count() == 0
    assert page.title() != "run"


def test_browsing_goes_by_offset_or_time_and_follows_live(page, cluster):
    page.goto("/#/topics/orders/records/0")
    first = page.locator(".records tbody tr").first
    expect(first).to_contain_text("order 70")
    for place, value in [("5", "order 5"), ("2023-11-14 22:30", "order 17"), ("2023-11-14T23:40+01:00", "order 27")]:
        page.get_by_label("From").fill(place)
        page.get_by_label("From").press("Enter")
        expect(first).to_contain_text(value)
    page.get_by_role("button", name="Later").click()
    expect(first).to_contain_text("order 77")
    page.get_by_label("From").fill("soon")
    page.get_by_role("button", name="Show").click()
    expect(page.locator(".notice")).to_contain_text("neither an offset nor a time")
    page.get_by_role("button", name="Follow live").click()
    expect(first).to_contain_text("order 119")
    with Producer(cluster.address) as producer:
        producer.send("orders", "just now", partition=0)
    expect(first).to_contain_text("just now")


def test_a_group_shows_its_member_and_offsets_and_browsing_leaves_them_alone(page, cluster):
    with Admin(cluster.address) as admin:
        admin.create_topic("jobs")
        with Producer(cluster.address) as producer:
            producer.send_many("jobs", ["job"] * 100)
        with Consumer(cluster.address, ["jobs"], group=GROUP, auto_commit=False) as consumer:
            assert len(wait_for(lambda: consumer.poll(1.0, max_records=20), "records")) == 20
            consumer.commit()
            assert len(consumer.poll(10.0, max_records=30)) == 30
            page.goto("/")
            page.get_by_role("link", name=GROUP).click()
            expect(page.locator("h1")).to_have_text(GROUP)
            expect(page.locator("tr", has_text="jobs 0").locator("td.number")).to_have_text(
                ["20", "50", "100", "100", "80"]
            )
            expect(page.locator(".bar > div")).to_have_count(3)
            expect(page.locator(".chart polyline")).to_have_count(1)
            page.get_by_role("link", name="jobs 0").click()
            expect(page.locator(".records tbody tr")).to_have_count(50)
            assert [group.name for group in admin.list_groups()] == [GROUP]
            assert admin.describe_group(GROUP).partitions[0].committed_offset == 20


def test_a_thousand_partitions_are_all_on_the_map(page, cluster):
    with Admin(cluster.address) as admin:
        admin.create_topic("wide", partitions=1000)
        began = time.monotonic()
        page.goto("/#/topics/wide")
        expect(page.locator(".map .leader")).to_have_count(1000)
        print(f"drawn in {time.monotonic() - began:.2f} s")
        page.get_by_role("button", name="Show all 1,000").click()
        expect(page.get_by_role("link", name="999", exact=True)).to_be_visible()
        admin.delete_topic("wide")
        expect(page.locator("#failure")).to_contain_text("there is no topic 'wide'")


def test_a_killed_broker_comes_first_and_the_consoles_own_is_said_to_be_unreachable(page, cluster):
    page.goto("/")
    top = page.locator("main > :first-child")
    expect(top).to_contain_text("every replica is in sync")
    cluster.nodes[3].kill()
    expect(top).to_contain_text(f"Broker 3 at {cluster.nodes[3].address} is unreachable")
    top.get_by_role("link", name="orders").click()
    expect(page.locator(".map .lagging")).to_have_count(3)
    cluster.nodes[1].kill()
    expect(page.get_by_role("alert")).to_contain_text("is unreachable, so this page is out of date")
    cluster.start()
    expect(page.get_by_role("alert")).to_be_hidden()
    expect(page.locator(".map .lagging")).to_have_count(0)
