from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctrlr.errors import DataError, UsageError
from ctrlr.io.tables.times import BAD, MISSING, TimeReader


def microseconds(time):
    time = datetime.fromisoformat(time) if isinstance(time, str) else time
    since = time.replace(tzinfo=time.tzinfo or UTC) - datetime(1970, 1, 1, tzinfo=UTC)
    return since // timedelta(microseconds=1)


def read(*cells, form=None, order_only=False):
    return TimeReader(form, "t", order_only).instants(pa.array(cells, pa.string())).tolist()


@pytest.mark.parametrize(
    ("cell", "meaning"),
    [
        ("2024-02-29", "2024-02-29"),
        (" 2024-01-05 07:08 ", "2024-01-05T07:08"),
        ("2024-01-05T07:08:09.123456789Z", "2024-01-05T07:08:09.123456"),
        ("2024-01-05T07:08:09,5+05:30", "2024-01-05T01:38:09.5"),
        ("2024-01-05 07:08:09-08", "2024-01-05T15:08:09"),
        ("2024/1/5 7:08:09 UTC", "2024-01-05T07:08:09"),
        ("20240105T070809+0100", "2024-01-05T06:08:09"),
        ("25/01/2024 07:08", "2024-01-25T07:08"),
        ("25.1.2024", "2024-01-25"),
        ("1/25/24 12:08 AM", "2024-01-25T00:08"),
        ("1/25/2024, 7:08:09 pm", "2024-01-25T19:08:09"),
        ("05-Jan-24", "2024-01-05"),
        ("January 5, 2024", "2024-01-05"),
        ("Fri, 05 Jan 2024 07:08:09 GMT", "2024-01-05T07:08:09"),
        ("05/Jan/2024:07:08:09 -0700", "2024-01-05T14:08:09"),
        ("1704438489", "2024-01-05T07:08:09"),
        ("1704438489.25", "2024-01-05T07:08:09.25"),
        ("1704438489250", "2024-01-05T07:08:09.25"),
        ("1704438489250000000", "2024-01-05T07:08:09.25"),
        ("14102100", "2014-10-21T00:00"),
        ("14102123.0", "2014-10-21T23:00"),
        ("20240105", "2024-01-05"),
        ("2024010507", "2024-01-05T07:00"),
        ("20240105070809", "2024-01-05T07:08:09"),
        ("20130606000104828", "2013-06-06T00:01:04.828"),
    ],
)
def test_forms_are_recognised_and_their_names_read_alike(cell, meaning):
    reader = TimeReader(None, "t")
    assert reader.instants(pa.array([cell, "", None])).tolist() == [
        microseconds(meaning),
        MISSING,
        MISSING,
    ]
    assert read(cell, form=reader.format) == [microseconds(meaning)]


ZONES = st.integers(-23 * 60, 23 * 60).map(lambda minutes: timezone(timedelta(minutes=minutes)))


@given(st.datetimes(datetime(1000, 1, 2), datetime(9999, 1, 1), timezones=ZONES))
def test_patterns_agree_with_python(time):
    assert read(time.isoformat()) == [microseconds(time)]
    for pattern in ("%d/%m/%Y %H:%M:%S.%f%z", "[%A %B %d %Y] %I.%M.%S %f %p %z", "%Y%m%d%H年"):
        text = time.strftime(pattern)
        assert read(text, form=pattern) == [microseconds(datetime.strptime(text, pattern))]


@given(st.lists(st.text("0123456789-/:. TZ+apm\0é", max_size=24)))
def test_any_text_gives_a_time_or_a_mark(cells):
    for form in ("iso", "day-first", "month-first", "epoch", "%y%m%d%H"):
        times = np.array(read(*cells, form=form), np.int64)
        assert (abs(times[times > BAD]) < 2.6e17).all()
        assert (times == MISSING).tolist() == [not cell.strip() for cell in cells]


@pytest.mark.parametrize(
    "cell",
    ["2023-02-29", "2024-13-01", "2024-01-05 24:00", "2024-01-05 13:00 PM", "2024-01-05 7:08 EST"],
)
def test_impossible_times_are_bad(cell):
    assert read("2024-01-01", cell)[1] == BAD


def test_a_later_cell_cannot_change_the_form():
    reader = TimeReader(None, "t")
    assert reader.instants(pa.array(["01/02/2024", "13/02/2024"]))[0] == microseconds("2024-02-01")
    assert reader.instants(pa.array(["02/13/2024"]))[0] == BAD
    assert "day-first" in reader.explain("02/13/2024")


@pytest.mark.parametrize("cell", ["01/02/2024", "21/10/14", "01022024", "20120606"])
def test_an_ambiguous_date_asks_for_the_format(cell):
    with pytest.raises(DataError, match="--time-format"):
        read(cell)


def test_a_date_pattern_allows_a_time():
    assert read("01/02/2024 10:30", form="%m/%d/%Y") == [microseconds("2024-01-02T10:30")]


def test_plain_numbers_sort_but_have_no_clock():
    cells = ["-3", "-0.5", "0", "9", "9.5", "10"]
    reader = TimeReader(None, "t", order_only=True)
    keys = reader.instants(pa.array(cells)).tolist()
    assert keys == sorted(set(keys))
    assert [reader.show(key) for key in keys] == cells
    assert read("20120606", order_only=True) == read("20120606", form="number", order_only=True)
    with pytest.raises(DataError, match="plain numbers"):
        read(*cells)


def test_the_clock_is_the_one_written_or_the_one_asked_for():
    cells = pa.array(["x", "2024-01-05T23:00-08:00"])[1:]
    for offset, shown in ((None, "2024-01-05T23:00"), (3600, "2024-01-06T08:00")):
        clock, offsets, _ = TimeReader(None, "t").clock(cells, offset)
        assert (clock.tolist(), set(offsets)) == ([microseconds(shown)], {-8 * 3600})


def test_times_with_and_without_offsets_get_a_warning(caplog):
    read("2024-01-05T23:00-08:00", "2024-01-05T23:00")
    assert "taken as UTC" in caplog.text


@pytest.mark.parametrize("form", ["dd/MM/yyyy", "%Q", "%Y %", "%d/%M/%Y", "%F %I:%M"])
def test_a_wrong_pattern_is_refused(form):
    with pytest.raises(UsageError, match="--time-format"):
        TimeReader(form, "t")
