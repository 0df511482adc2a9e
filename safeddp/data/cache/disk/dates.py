"""The dates and missing values that a table's rows hold, as plain fields."""

import datetime
import decimal
import importlib
import numbers
import sys
import zoneinfo
from typing import Any

import numpy as np


def _zone_name(value: Any) -> str | None:
    return getattr(value.tzinfo, "key", None) or getattr(value.tzinfo, "zone", None)  # zoneinfo's or pytz's


def fields_of(value: Any) -> list[object] | None:
    kind, pandas = type(value), sys.modules.get("pandas")
    if kind in (datetime.date, datetime.time, decimal.Decimal):
        return [kind.__name__, str(value)]
    if kind is datetime.datetime:
        return ["datetime", value.isoformat(), _zone_name(value)]
    if kind is datetime.timedelta:
        return ["timedelta", value.days, value.seconds, value.microseconds]
    if pandas is None:
        return None
    if kind is pandas.Timestamp:
        return ["Timestamp", value.isoformat(), _zone_name(value), getattr(value, "unit", "ns")]
    if kind is pandas.Timedelta:
        return ["Timedelta", int(value.asm8.astype("i8")), getattr(value, "unit", "ns")]
    if kind is pandas.Period:
        return ["Period", str(value), value.freqstr]
    if kind is pandas.Interval and isinstance(value.left, numbers.Real):  # as from pandas.cut
        return ["Interval", *np.array([value.left, value.right]).tolist(), value.closed]
    return ["NA"] if value is pandas.NA else ["NaT"] if value is pandas.NaT else None


def value_of(kind: str, *fields: Any) -> object:
    if kind in ("date", "time"):
        return getattr(datetime, kind).fromisoformat(*fields)
    if kind == "datetime":
        moment = datetime.datetime.fromisoformat(fields[0])
        return moment.astimezone(zoneinfo.ZoneInfo(fields[1])) if fields[1] else moment
    if kind in ("timedelta", "Decimal"):
        return (datetime.timedelta if kind == "timedelta" else decimal.Decimal)(*fields)
    pandas = importlib.import_module("pandas")

    if kind == "Timestamp":
        stamp = pandas.Timestamp(fields[0]).tz_convert(fields[1]) if fields[1] else pandas.Timestamp(fields[0])
        return stamp.as_unit(fields[2]) if hasattr(stamp, "as_unit") else stamp
    if kind in ("Timedelta", "Period", "Interval"):
        return getattr(pandas, kind)(*fields)
    return {"NA": pandas.NA, "NaT": pandas.NaT}[kind]
