import json
import subprocess
import sys

PROGRAM = """
import logging
from skidway.broker.commands.logs import configure_logging

configure_logging("info", 1)
logging.getLogger("grpc").warning("Aborting method [%s] due to server stop.", "/Link")
logging.getLogger("grpc").warning("Something else")
"""


def test_a_library_warning_is_logged_unless_it_is_of_a_stream_cut_by_a_stop():
    said = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, check=True).stderr
    assert [json.loads(line)["event"] for line in said.splitlines()] == ["Something else"]
