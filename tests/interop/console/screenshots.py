"""Pictures of the console's pages on a busy cluster: python -m tests.interop.console.screenshots DIRECTORY"""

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
from skidway.client import Admin, Consumer, Producer
from tests.interop.console.test_browser import CHROMIUM

PAGES = {"overview": "", "topic": "topics/orders", "records": "topics/orders/records/0", "group": "groups/billing"}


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
            consumer.poll(0.5, max_records=30)


def main(directory):
    stop = threading.Event()
    with tempfile.TemporaryDirectory() as data, Cluster(data) as cluster, sync_playwright() as playwright:
        with Admin(cluster.address) as admin:
            for name, partitions in [("orders", 6), ("payments", 3), ("page-views", 200)]:
                admin.create_topic(name, partitions)
        workers = [threading.Thread(target=work, args=(cluster.address, stop)) for work in (write, read, read)]
        for worker in workers:
            worker.start()
        try:
            browser = playwright.chromium.launch(executable_path=CHROMIUM, args=["--no-proxy-server"])
            pages = {name: browser.new_page(viewport={"width": 1240, "height": 600}) for name in [*PAGES, "wide"]}
            for name, page in pages.items():
                page.goto(f"{cluster.nodes[1].console_url}/#/{PAGES.get(name, 'topics/page-views')}")
            pages["wide"].emulate_media(color_scheme="dark")
            time.sleep(45)  # For the charts to fill.
            cluster.nodes[3].kill()
            expect(pages["overview"].locator("main")).to_contain_text("is unreachable", timeout=60_000)
            for name in ("topic", "wide"):
                expect(pages[name].locator(".map .lagging").first).to_be_visible(timeout=60_000)
            for name, page in pages.items():
                page.screenshot(path=directory / f"{name}.png", full_page=name not in ("records", "wide"))
        finally:
            stop.set()
            for worker in workers:
                worker.join()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
