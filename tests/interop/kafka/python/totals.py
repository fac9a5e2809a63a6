"""totals.py BROKERS NAME STATE_DIRECTORY COUNT: a Quix Streams application that sums amounts by item into NAME-out."""

import sys

from quixstreams import Application

brokers, name, state_directory, count = sys.argv[1:]


def add(order, state):
    state.set("total", state.get("total", 0) + order["amount"])
    return {"total": state.get("total")}


app = Application(brokers, consumer_group=name, auto_offset_reset="earliest", state_dir=state_directory)
app.dataframe(app.topic(name)).group_by("item").apply(add, stateful=True).to_topic(app.topic(f"{name}-out"))
app.run(count=int(count))
