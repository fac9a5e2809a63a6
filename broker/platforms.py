"""Where a broker can run. The commands and the fixtures ask before they import anything that needs Unix."""

import sys


def why_no_broker() -> str | None:
    if sys.platform == "win32":
        return (
            "a Skidway broker does not run on Windows. Run it in WSL 2 or in a container; "
            "the Python client and the client commands work here"
        )
    return None
