"""Finding and showing records, in headless Chromium."""

import pytest
from playwright.sync_api import expect

from skidway.broker.testing import Cluster
from skidway.client import Admin, Producer

HTML = "<img src=x onerror=\"document.title='run'\"><script>document.title='run'</script>"
JSON = '{"id":12345678901234567890,"tags":["a"]}'
BEGAN_MS = 1_700_000_000_000  # 23:13:20 in Berlin.


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("records"), brokers=1) as cluster, Admin(cluster.address) as admin:
        admin.create_topic("orders", partitions=3, config={"retention.ms": -1})
        with Producer(cluster.address) as producer:
            for n in range(120):
                fields = {"key": f"c{n % 10}", "headers": [("mod", b"%d" % (n % 7))], "partition": n % 3}
                producer.send("orders", f"Order {n}.", timestamp_ms=BEGAN_MS + n * 60_000, **fields)
            producer.send("odd", HTML, key=HTML, headers=[(HTML, HTML.encode())])
            producer.send("odd", JSON)
            producer.send("odd", b"\x00\xff\x10A" * 100_000, key=b"")
        yield cluster


def values(page):
    return page.locator(".records td:last-child pre")


def orders(*numbers):
    return [f"Order {n}." for n in numbers]


def search(page, button="Search", **fields):
    for label, text in fields.items():
        page.get_by_label(label.replace("_", " ")).fill(text)
    page.get_by_role("button", name=button, exact=True).click()


def test_a_record_is_shown_whole_as_text_json_or_hex_and_never_as_markup(page):
    page.goto("/#/topics/odd/records")
    expect(page.locator(".records tbody tr").last.locator("pre")).to_have_text([HTML, HTML])
    page.get_by_role("link", name="0 at 0").click()
    expect(page.locator("main pre, #headers dt")).to_have_text([HTML] * 4)
    assert page.locator("main img, main script").count() == 0 and page.title() != "run"
    page.goto("/#/topics/odd/records/0/1")
    expect(page.locator("#value h2")).to_contain_text("JSON")
    assert page.locator("#value pre").text_content() == '{\n  "id": 12345678901234567890,\n  "tags": [\n    "a"\n  ]\n}'
    page.get_by_label("Copy the value").click()
    expect(page.get_by_label("Copy the value")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == JSON
    page.goto("/#/topics/odd/records/0/2")
    expect(page.locator("#value h2")).to_contain_text("hex, 391 KiB")
    with page.expect_download() as download:
        page.get_by_label("Download the value").click()
    assert download.value.path().read_bytes() == b"\x00\xff\x10A" * 100_000
    page.get_by_role("button", name="Show the other").click()
    expect(page.get_by_role("button", name="Show the other")).to_be_hidden()
    assert page.locator("#value pre").text_content().endswith("00061a70  " + "00 ff 10 41 " * 4 + " " + "...A" * 4)


def test_a_search_covers_all_partitions_and_its_address_brings_it_back(page):
    page.goto("/#/topics/orders/records")
    expect(values(page)).to_have_text(orders(*range(119, 69, -1)))
    page.get_by_role("link", name="Earlier").click()
    expect(values(page)).to_have_text(orders(*range(69, 19, -1)))
    assert page.evaluate("scrollY") == 0
    page.reload()
    expect(values(page)).to_have_text(orders(*range(69, 19, -1)))
    page.get_by_role("link", name="2 at 7", exact=True).scroll_into_view_if_needed()
    page.wait_for_function("() => history.state.scrollY > 0")
    scrolled = page.evaluate("scrollY")
    page.get_by_role("link", name="2 at 7", exact=True).click()
    expect(page.locator("#value pre")).to_have_text("Order 23.")
    page.go_back()
    page.wait_for_function("y => scrollY === y", arg=scrolled)

    search(page, Key_is="c3", Header="mod=0")
    expect(values(page)).to_have_text(orders(63))
    search(page, Key_is="", Header="", Value_contains="ORDER 1", From="14 Nov 2023 23:30", Until="2023-11-14T23:55Z")
    expect(values(page)).to_have_text(orders(101, 100, 19, 18, 17))
    expect(page.get_by_label("From")).to_have_value("2023-11-14 23:30:00+01:00")
    search(page, From="01/02/2025")
    expect(page.locator(".notice.bad")).to_contain_text("01/02/2025")
    page.go_back()
    expect(values(page)).to_have_text(orders(63))
    expect(page.get_by_label("Key is")).to_have_value("c3")


def test_a_record_gives_way_to_that_of_a_new_topic_of_the_same_name(page, cluster):
    with Admin(cluster.address) as admin, Producer(cluster.address) as producer:
        producer.send("again", "old", timestamp_ms=BEGAN_MS).result()
        page.goto("/#/topics/again/records/0/0")
        expect(page.locator("#value pre")).to_have_text("old")
        page.context.set_offline(True)
        admin.delete_topic("again")
    with Producer(cluster.address) as producer:
        producer.send("again", "new", timestamp_ms=BEGAN_MS).result()
    page.context.set_offline(False)
    expect(page.locator("#value pre")).to_have_text("new")


def test_paging_skips_no_large_record(page, cluster):
    with Producer(cluster.address) as producer:
        producer.send_many("large", [f"{n:03}" + " " * 60_000 for n in range(70)])
    page.goto("/#/topics/large/records")
    expect(values(page)).to_have_text([f"{n:03}" for n in range(69, 19, -1)])
    page.get_by_role("link", name="Earlier").click()
    expect(values(page)).to_have_text([f"{n:03}" for n in range(19, -1, -1)])


def test_a_search_can_be_cancelled_and_taken_up_again(page):
    held = []
    page.route("**/api/search*", lambda route: held.append(route), times=1)
    page.goto("/#/topics/orders/records?key=c0")
    expect(page.get_by_role("progressbar")).to_be_visible()
    page.get_by_role("button", name="Cancel").click()
    page.get_by_role("button", name="Search on").click()
    expect(values(page)).to_have_text(orders(*range(110, -1, -10)))


def test_following_shows_new_matches_until_the_topic_is_deleted(page, cluster):
    with Admin(cluster.address) as admin, Producer(cluster.address) as producer:
        admin.create_topic("live", partitions=2)
        producer.send("live", "a match").result()
        page.goto("/#/topics/live/records")
        search(page, "Follow live", Value_contains="match")
        expect(page.get_by_role("status")).to_contain_text("Following")
        producer.send_many("live", ["no", "a later match"]).result()
        expect(values(page)).to_have_text(["a later match", "a match"])
        admin.delete_topic("live")
    expect(page.locator(".notice.bad")).to_contain_text("no topic 'live'")
    expect(values(page)).to_have_count(0)
