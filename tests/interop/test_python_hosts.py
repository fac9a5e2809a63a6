"""A producer in real servers' workers delivers what it has buffered when they are recycled and when they are stopped.

Its `linger` is so long that nothing but the end of a worker sends a record.
"""

import contextlib
import http.client
import os
import signal
import socket
import subprocess
import sys

import pytest

from tests.integration.client.support import read_all
from tests.waiting import wait_for

WSGI = """
import os
from skidway.client import Producer

producer = Producer(os.environ["BROKER"], linger=60, timeout=600)
producer.send("other", "in use before the fork")

def app(environ, start_response):
    producer.send("t", environ["PATH_INFO"][1:])
    start_response("204 No Content", [])
    return []
"""
ASGI = """
import os
from skidway.client import AsyncProducer

producer = AsyncProducer(os.environ["BROKER"], linger=60, timeout=600)

async def app(scope, receive, send):
    if scope["type"] == "lifespan":
        async with producer:
            await receive()
            await send({"type": "lifespan.startup.complete"})
            await receive()
        await send({"type": "lifespan.shutdown.complete"})
    else:
        producer.send("t", scope["path"][1:])
        await send({"type": "http.response.start", "status": 204})
        await send({"type": "http.response.body"})
"""
CELERY = """
import os, pathlib
from celery import Celery
from skidway.client import Producer

app = Celery(broker="filesystem://")
app.conf.broker_transport_options = {"data_folder_in": "queue", "data_folder_out": "queue", "polling_interval": 0.1}
producer = Producer(os.environ["BROKER"], linger=60, timeout=600)

@app.task(name="send")
def send(number):
    producer.send("t", str(number))
    pathlib.Path(f"done-{number}").touch()
"""
GUNICORN = ["gunicorn", "--max-requests", "3", "--no-control-socket", "--bind", "fd://{fd}", "hosted:app"]
SERVERS = {
    "gunicorn": (WSGI, [*GUNICORN, "--preload"]),
    "gunicorn with threads": (WSGI, [*GUNICORN, "--threads", "4"]),
    "gunicorn with gevent": (WSGI, [*GUNICORN, "--worker-class", "gevent"]),
    "gunicorn with gevent, preloaded": (WSGI, [*GUNICORN, "--worker-class", "gevent", "--preload"]),
    "uvicorn": (ASGI, ["uvicorn", "--fd", "{fd}", "hosted:app"]),
}
NUMBERS = range(5)


@contextlib.contextmanager
def hosting(source, arguments, directory, broker, **options):
    """The server is sent SIGTERM at the end of the block, and by then must have delivered every number once."""
    (directory / "hosted.py").write_text(source)
    environment = os.environ | {"BROKER": broker.address, "C_FORCE_ROOT": "1"}
    command = [sys.executable, "-m", *arguments]
    with subprocess.Popen(command, cwd=directory, env=environment, start_new_session=True, **options) as server:
        try:
            yield environment
            server.terminate()
            server.wait(60)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
    assert sorted(int(record.value) for record in read_all(broker.address, "t")) == list(NUMBERS)


@pytest.mark.parametrize("server", SERVERS)
def test_a_web_server(server, tmp_path, skidway_broker):
    source, arguments = SERVERS[server]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        arguments = [argument.format(fd=listener.fileno()) for argument in arguments]
        with hosting(source, arguments, tmp_path, skidway_broker, pass_fds=[listener.fileno()]):
            for number in NUMBERS:
                with contextlib.closing(http.client.HTTPConnection(*listener.getsockname(), timeout=60)) as connection:
                    connection.request("GET", f"/{number}")
                    assert connection.getresponse().status == 204


@pytest.mark.parametrize("recycled", [False, True])
def test_celery_s_prefork_pool(tmp_path, skidway_broker, recycled):
    """With this transport Celery's shutdown ends a replacement worker with SIGKILL, so that one is given no task."""
    (tmp_path / "queue").mkdir()
    arguments = ["celery", "-A", "hosted", "worker", "--concurrency", "1", *["--max-tasks-per-child", "5"] * recycled]
    with hosting(CELERY, arguments, tmp_path, skidway_broker) as environment:
        enqueue = f"import hosted\nfor number in {NUMBERS}: hosted.send.delay(number)"
        subprocess.run([sys.executable, "-c", enqueue], cwd=tmp_path, env=environment, check=True, timeout=60)
        wait_for(lambda: len(list(tmp_path.glob("done-*"))) == len(NUMBERS), "the tasks to run")
        if recycled:
            wait_for(lambda: len(read_all(skidway_broker.address, "t")) == len(NUMBERS), "the worker to be replaced")
