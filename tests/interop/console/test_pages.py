"""The console's pages in headless Chromium, against real brokers."""

import re
import time

import pytest
from playwright.sync_api import expect

from skidway.broker.testing import Cluster
from skidway.client import Admin, Consumer, Producer, Queue
from tests.integration.mirror.support import shell_for
from tests.waiting import wait_for

GROUP = "<b>bill'ing</b> #1/2?"
pytestmark = pytest.mark.timeout(400)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("console")) as cluster:
        with Admin(cluster.address) as admin:
            admin.create_topic("orders", partitions=3)
        yield cluster


@pytest.fixture(scope="module")
def admin(cluster):
    with Admin(cluster.address) as admin:
        yield admin


def cells(page, table, text):
    return page.locator(f"#{table} tbody tr", has_text=text).locator("td")


def test_a_group_shows_who_is_behind_and_an_update_disturbs_nothing(page, cluster, admin):
    with Producer(cluster.address) as producer:
        producer.send_many("jobs", ["job"] * 100, timestamps_ms=[int(time.time() - 7230) * 1000] * 100).result()
        with Consumer(cluster.address, ["jobs"], group=GROUP, auto_commit=False) as consumer:
            assert len(wait_for(lambda: consumer.poll(1.0, max_records=20), "records")) == 20
            consumer.commit()
            assert len(consumer.poll(10.0, max_records=30)) == 30
            page.set_viewport_size({"width": 390, "height": 500})
            page.goto("/#/groups")
            expect(cells(page, "groups", GROUP).nth(1)).to_have_text("80")
            page.get_by_role("link", name=GROUP).click()
            row = cells(page, "partitions", "jobs 0")
            expected = ["jobs 0", "80", re.compile("^2 h"), "steady", "reading, not committing"]
            expect(row).to_have_text([*expected, re.compile("."), "", "20", "50", "100", "100"])
            expect(page.locator("code")).to_contain_text(r"latest '<b>bill'\''ing</b> #1/2?' jobs")

            page.get_by_label("Filter partitions").fill("jobs")
            page.evaluate("getSelection().selectAllChildren(document.querySelector('h1'))")
            page.evaluate("document.querySelector('#partitions .scroller').scrollLeft = 120")
            state = "[scrollY, document.querySelector('#partitions .scroller').scrollLeft, document.activeElement.type]"
            before = page.evaluate(state)
            producer.send_many("jobs", ["job"] * 1000).result()
            expect(row.nth(1)).to_have_text("1,080")
            expect(row.nth(3)).to_contain_text("+")
            assert page.evaluate(state) == before and before[0] > 0 and before[1:] == [120, "search"]
            assert page.evaluate("getSelection().toString()") == GROUP
            assert page.evaluate("document.documentElement.scrollWidth") == 390
    page.get_by_role("link", name="Skidway").click()
    expect(page.locator(".notice li")).to_have_text(f"1 group over ten minutes behind: {GROUP}.")
    admin.delete_group(GROUP)


def test_a_list_is_filtered_and_sorted_by_keyboard_and_a_reload_keeps_that(page, admin):
    for name, partitions in (("list-a", 2), ("list-b", 10), ("list-c", 1)):
        admin.create_topic(name, partitions)
    page.goto("/#/topics")
    expect(page.get_by_label("Filter topics")).to_be_visible()
    page.keyboard.press("Tab")
    page.keyboard.type("LIST-")
    for key in ("Tab", "Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    for _ in range(2):
        expect(page.locator("#topics td:first-child")).to_have_text(["list-b", "list-a", "list-c"])
        page.reload()


def test_a_queue_shows_its_stuck_key_and_its_dead_letters_with_their_errors(page, cluster, admin):
    with Producer(cluster.address) as producer:
        producer.send_many("mail", ["bad", "slow", "behind"], keys=["x", "k", "k"]).result()
    admin.create_queue("mailer", ["mail"], key_order=True, backoff=3600)
    with Queue(cluster.address, "mailer") as queue:
        tasks = []
        wait_for(lambda: tasks.extend(queue.take(10)) or len(tasks) == 2, "two tasks")
        for task in tasks:
            task.reject("<i>no such address</i>") if task.value == b"bad" else task.retry(error="the server is busy")
    page.goto("/")
    page.locator(".notice li", has_text="dead letters").get_by_role("link", name="mailer").click()
    stuck = ["k", "1", "mail 0 at 1", re.compile("backing off until"), "1", "the server is busy"]
    expect(cells(page, "keys", "mail")).to_have_text(stuck)
    expect(cells(page, "letters", "bad")).to_contain_text(["<i>no such address</i>", "1", "x", "bad"])
    page.get_by_role("link", name="Queues").click()
    expect(cells(page, "queues", "mailer").nth(5)).to_have_text("1")
    admin.delete_queue("mailer")


def test_open_transactions_and_mirrors_are_listed(page, cluster, admin, skidway_broker):
    page.goto("/#/transactions")
    with Producer(cluster.address, transactional_id="biller") as producer, producer.transaction():
        producer.send("orders", "open", partition=2).result()
        expect(cells(page, "transactions", "biller").nth(1)).to_have_text("open")
        expect(cells(page, "waiting", "orders 2")).to_contain_text(["orders 2", "0", "biller"])
    expect(page.locator("main")).to_contain_text("No transaction that you may see is open")
    with Admin(skidway_broker.address) as there, shell_for(cluster.address) as skidway:
        there.create_topic("copied")
        skidway.start("mirror", skidway_broker.address)
        page.get_by_role("link", name="Mirrors").click()
        expect(cells(page, "mirrors", "copied")).to_contain_text(["copying", "0", "skidway topic promote copied"])
    admin.delete_topic("copied")


def test_a_thousand_partitions_are_all_on_the_map_and_can_be_searched(page, cluster, admin):
    admin.create_topic("wide", partitions=1000, replicas=1)
    with Producer(cluster.address) as producer:
        producer.send_many("wide", ["v"] * 60, keys=map(str, range(60)))
    page.goto("/#/topics/wide/records")
    page.get_by_role("link", name="Earlier").click()
    expect(page.locator(".records tbody tr")).to_have_count(10)
    page.get_by_role("link", name="wide").click()
    expect(page.locator(".map .leader")).to_have_count(1000)
    page.get_by_label("Filter partitions").fill("999")
    expect(page.get_by_role("link", name="999", exact=True)).to_be_visible()
    admin.delete_topic("wide")
    expect(page.locator(".notice", has_text="Not found")).to_contain_text("no topic 'wide'")


def test_killed_brokers_come_first_and_old_data_never_passes_for_current(page, cluster, admin):
    admin.seek_group("idle", "orders", "earliest")
    page.goto("/")
    top = page.locator(".page > :first-child")
    expect(top).to_contain_text("every replica is in sync")
    expect(cells(page, "brokers", cluster.nodes[3].address)).to_contain_text(["live", "0.", "iB of"])
    page.evaluate("getSelection().selectAllChildren(document.querySelector('.brand'))")
    cluster.nodes[3].kill()
    expect(top).to_contain_text(f"Broker 3 at {cluster.nodes[3].address} is unreachable")
    expect(top).to_contain_text("Replicas out of sync")
    cluster.nodes[2].kill()
    expect(top).to_contain_text("There is no controller")
    expect(cells(page, "brokers", cluster.nodes[2].address)).to_contain_text(["unreachable", "unknown"])
    expect(page.locator(".figure", has_text="Brokers live")).to_contain_text("1 of 3")
    cluster.nodes[1].kill()
    expect(page.get_by_role("alert")).to_contain_text(re.compile(r"is unreachable\. What you see is .* old"))
    first = page.locator("#age").text_content()
    expect(page.locator("#age")).not_to_have_text(first)
    assert page.title().startswith("Out of date")
    cluster.start()
    expect(page.get_by_role("alert")).to_be_hidden()
    expect(top).to_contain_text("every replica is in sync")


def test_a_lag_that_is_unknown_is_not_shown_as_zero(page, cluster, admin):
    admin.create_topic("lonely", assignments=[[1], [3]])
    admin.seek_group("blind", "lonely", "earliest")
    cluster.nodes[3].kill()
    page.goto("/#/groups")
    expect(cells(page, "groups", "blind")).to_contain_text(["blind", "unknown", "unknown"])
    page.get_by_role("link", name="blind").click()
    expect(page.locator(".figure", has_text="Lag in records")).to_contain_text("unknown")
    expect(cells(page, "partitions", "lonely 0").nth(1)).to_have_text("0")
