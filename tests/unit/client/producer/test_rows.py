"""A column that offers Arrow gives `send_many` the same records as iterating over it would."""

import polars
import pytest

from skidway.client._producer.rows import checked_rows


@pytest.mark.parametrize("kind", [polars.Object, polars.Categorical, polars.Enum(["b", "a"])], ids=str)
def test_a_polars_series_that_does_not_hold_its_text_in_place(kind):
    series = polars.Series(["a", None, "b", "a"], dtype=kind)
    rows = checked_rows(series, series, None, None)
    assert list(rows.values) == list(rows.keys) == [b"a", None, b"b", b"a"]
