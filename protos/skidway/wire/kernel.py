"""Whether the loops that run for each record are compiled. A wheel has them if its build found a C compiler.

The Python code is the reference, and the fallback. A compiled loop takes only records that are plainly well formed. At
any other it stops and the Python code takes over, so that both builds accept the same bytes and give the same errors.
tests/kernel holds the two equal.
"""

from importlib.util import find_spec

COMPILED = find_spec("skidway.wire._kernel") is not None
