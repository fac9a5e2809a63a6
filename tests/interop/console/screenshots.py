"""Pictures of every page of the console, wide and light, and narrow and dark, on a busy cluster that loses a broker.

python -m tests.interop.console.screenshots DIRECTORY
"""

import itertools
import json
import math
import sys
import tempfile
import threading
import time
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

from skidway.broker.testing import Cluster
from skidway.client import Admin, Consumer, Producer, Queue
from tests.integration.mirror.support import shell_for
from tests.interop.console.chromium import launch

PAGES = {
    "overview": "",
    "topics": "topics",
    "topic": "topics/orders",
    "records": "topics/orders/records?key=customer-7",
    "record": "topics/orders/records/0/5",
    "groups": "groups",
    "group": "groups/billing",
    "queues": "queues",
    "queue": "queues/emails",
    "transactions": "transactions",
    "mirrors": "mirrors",
}
LOOKS = {"wide": ({"width": 1240, "height": 600}, "light"), "narrow": ({"width": 390, "height": 700}, "dark")}


def write(address, stop):
    with Producer(address) as producer:
        for tick in itertools.count():
            for number in range(int(60 + 40 * math.sin(tick / 25))):
                order = json.dumps({"order": tick * 100 + number, "total": number * 7 % 90 + 0.5, "paid": True})
                producer.send("orders", order, key=f"customer-{number}", headers=[("source", b"web")])
            if stop.wait(0.1):
                return


def read(address, stop):
    with Consumer(address, ["orders"], group="billing") as consumer:
        while not stop.wait(0.1):
            consumer.poll(0.5, max_records=25)


def work(address, stop):
    with Queue(address, "emails") as queue:
        while not stop.is_set():
            for task in queue.take(500):
                if json.loads(task.value)["order"] in (3, 4):
                    task.reject("KeyError: 'address'")
                elif task.record.key == b"customer-11":
                    task.retry(delay=600, error="SMTPServerDisconnected: connection closed")
                else:
                    task.ack()


def hold_a_transaction(address, stop):
    with Producer(address, transactional_id="payouts-1", transaction_timeout=600) as producer, producer.transaction():
        producer.send("payments", "pending")
        stop.wait()


def photograph(browser, url, directory):
    pages = {}
    for (name, path), (look, (viewport, scheme)) in itertools.product(PAGES.items(), LOOKS.items()):
        page = pages[f"{name}-{look}"] = browser.new_page(viewport=viewport, color_scheme=scheme)
        page.goto(f"{url}/#/{path}")
    time.sleep(15)  # For the charts to fill.
    yield
    expect(pages["overview-wide"].locator("main")).to_contain_text("out of sync", timeout=60_000)
    time.sleep(8)
    for name, page in pages.items():
        page.screenshot(path=directory / f"{name}.png", full_page=not name.startswith("records"))


def main(directory):
    stop = threading.Event()
    with (
        tempfile.TemporaryDirectory() as data,
        Cluster(Path(data, "here")) as cluster,
        Cluster(Path(data, "there"), brokers=1) as source,
        shell_for(cluster.address) as skidway,
        sync_playwright() as playwright,
    ):
        with Admin(cluster.address) as admin, Admin(source.address) as there:
            for name, partitions in [("orders", 6), ("payments", 3), ("page-views", 24)]:
                admin.create_topic(name, partitions)
            admin.create_queue("emails", ["orders"], key_order=True)
            there.create_topic("stock", 3)
        skidway.start("mirror", source.address)
        jobs = (write, read, read, work, hold_a_transaction)
        workers = [threading.Thread(target=job, args=(cluster.address, stop)) for job in jobs]
        for worker in workers:
            worker.start()
        try:
            for _ in photograph(launch(playwright), cluster.nodes[1].console_url, directory):
                cluster.nodes[3].kill()
        finally:
            stop.set()
            for worker in workers:
                worker.join()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
