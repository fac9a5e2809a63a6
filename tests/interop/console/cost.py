"""What an open tab costs a broker that has 2,000 topics, and 2,000 groups that are all behind. Linux only.

python -m tests.interop.console.cost
"""

import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

from skidway.broker.testing import Cluster
from skidway.client import Admin, Producer
from tests.interop.console.chromium import launch

COUNT = 2000
SECONDS = 120


def core_percent(broker, wait):
    def used():
        fields = Path(f"/proc/{broker.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    before = used()
    wait(SECONDS)
    return 100 * (used() - before) / SECONDS


def main():
    names = [f"name-{number}" for number in range(COUNT)]
    with tempfile.TemporaryDirectory() as data, Cluster(data, brokers=1) as cluster, sync_playwright() as playwright:
        with Admin(cluster.address, timeout=120) as admin, ThreadPoolExecutor(32) as pool:
            list(pool.map(admin.create_topic, names))
            with Producer(cluster.address, timeout=120) as producer:
                for name in names:
                    producer.send(name, b"unread")
            list(pool.map(lambda name: admin.seek_group(name, name, "earliest"), names))
        broker, page = cluster.nodes[1], launch(playwright).new_page()
        for section in ("topics", "groups"):
            began = time.monotonic()
            page.goto(f"{broker.console_url}/#/{section}")
            expect(page.locator(f"#{section} tbody tr")).to_have_count(100, timeout=60_000)
            shown = time.monotonic()
            page.get_by_label(f"Filter {section}").fill("name-1999")
            expect(page.locator(f"#{section} tbody tr")).to_have_count(1)
            print(
                f"{section}: shown in {shown - began:.2f} s, filtered in {time.monotonic() - shown:.2f} s", flush=True
            )
        page.goto(f"{broker.console_url}/#/")
        expect(page.locator(".notice.good")).to_be_visible(timeout=60_000)
        spent_ms = []
        page.on("response", lambda reply: spent_ms.append(float(reply.headers["server-timing"].partition("=")[2])))
        with_tab = core_percent(broker, lambda seconds: page.wait_for_timeout(1000 * seconds))
        page.close()
        print(f"% of a core, by the broker's own count for each answer: {sum(spent_ms) / 10 / SECONDS:.1f}", flush=True)
        print(f"% of a core: {with_tab:.1f} with the overview open, {core_percent(broker, time.sleep):.1f} without")


if __name__ == "__main__":
    main()
