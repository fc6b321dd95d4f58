"""Point cloud messages as points and the times at which they were measured."""

import struct
from typing import Any

import numpy as np
from jaxtyping import Float
from numpy import ndarray

from ....models.drive import Points
from ..captures import MAX_POINTS, MAX_RANGE_M, unit_intensity
from .containers import Topic
from .messages import LIVOX, decode, peek_header

TYPES = dict(enumerate(("i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8"), start=1))  # PointField's numbers
# Velodyne, Ouster, Hesai and RoboSense and Livox, Livox's older drivers, Autoware, and others
TIME_FIELDS = ("time", "t", "timestamp", "offset_time", "time_stamp", "time_offset", "timestamps", "point_time")
INTENSITY_FIELDS = ("reflectivity", "intensity", "i")  # Ouster's intensity counts photons, and has no bound
UNITS_S = (1.0, 1e-3, 1e-6, 1e-9)
MAX_SWEEP_S = 0.5
MIN_EPOCH_NS = 2 * 10**9  # before it, times from the epoch look like times from the stamp
MIN_RANGE_M = 0.05  # some drivers put the rays that met nothing at the origin


def _table(data: ndarray, layout: dict[str, tuple[str, int]], step: int, count: int) -> ndarray:
    if count > MAX_POINTS:
        raise ValueError(f"{count:,} points are over the limit of {MAX_POINTS:,}")
    if len(data) < count * step or not count:
        raise ValueError(f"{len(data)} bytes are too few for {count} points" if count else "holds no point")
    formats, offsets = zip(*layout.values(), strict=True)
    kind = np.dtype({"names": list(layout), "formats": formats, "offsets": offsets, "itemsize": step})
    return np.frombuffer(np.ascontiguousarray(data), kind, count)


def _point_cloud(message: Any) -> ndarray:
    order, data, rows = ">" if message.is_bigendian else "<", message.data, message.height
    layout = {f.name.lower(): (order + TYPES[f.datatype], f.offset) for f in message.fields if f.datatype in TYPES}
    if not layout.keys() >= set("xyz"):
        raise ValueError(f"has no fields x, y and z, only {', '.join(layout) or 'none'}")
    used = message.width * message.point_step
    if message.row_step > used and len(data) == rows * message.row_step:
        data = data.reshape(rows, message.row_step)[:, :used].ravel()
    return _table(data, layout, message.point_step, message.width * rows)


def _livox(topic: Topic, data: bytes) -> ndarray:
    """After the header come a time base, a count, four bytes and the points. CDR aligns them, and ROS 1 does not."""
    start, is_cdr = peek_header(topic, data)[2], topic.encoding == "cdr"
    start += (4 - start) % 8 * is_cdr + 20
    if len(data) < start:
        raise ValueError(f"not a whole {topic.type} message")
    layout = {"offset_time": ("<u4", 0), "x": ("<f4", 4), "y": ("<f4", 8), "z": ("<f4", 12)}
    layout["reflectivity"] = ("u1", 16)
    points = np.frombuffer(data + b"\0" * is_cdr, np.uint8, offset=start)
    return _table(points, layout, 19 + is_cdr, struct.unpack_from("<I", data, start - 4)[0])


def cloud_table(topic: Topic, data: bytes) -> ndarray:
    """A structured array, with the names of its fields in lower case."""
    return _livox(topic, data) if topic.type in LIVOX else _point_cloud(decode(topic, data))


def _offsets_s(times: ndarray, stamp_ns: int) -> Float[ndarray, " n"]:
    """Drivers count in seconds or fractions of them, from the header's stamp or from some epoch, and do not say which.

    Only one unit makes a sweep last between a millisecond and half a second.
    """
    sample = times[:: len(times) // 2000 + 1]
    low, high = np.quantile(sample[np.isfinite(sample)] if np.isfinite(sample).any() else [0.0], [0.02, 0.98])
    for unit in UNITS_S if stamp_ns > MIN_EPOCH_NS else ():
        if abs(low * unit - stamp_ns * 1e-9) < 2 * MAX_SWEEP_S and (high - low) * unit <= MAX_SWEEP_S:
            return np.asarray(times * unit - stamp_ns // 10**9 - stamp_ns % 10**9 * 1e-9)
    unit = next((unit for unit in UNITS_S if (high - low) * unit <= MAX_SWEEP_S), 0.0)
    if not unit:
        return np.full(len(times), np.nan)
    if high == low:
        return np.zeros(len(times))
    if max(abs(low), abs(high)) * unit <= MAX_SWEEP_S:
        return np.asarray(times * unit)
    offsets_s = (times - low) * unit  # by the sensor's own clock, so the sweep is taken to start at the stamp
    return np.asarray(offsets_s - offsets_s[np.abs(offsets_s) <= MAX_SWEEP_S].min())


def measured_points(table: ndarray, stamp_ns: int, time_field: str | None, may_be_untimed: bool) -> Points:
    """Each point is still in the frame that the sensor had when it measured it."""
    names = table.dtype.names or ()
    with np.errstate(all="ignore"):
        xyz_m = np.stack([table[axis].astype(np.float32) for axis in "xyz"], axis=1)
        extent_m = np.maximum.reduce(np.abs(xyz_m.T))
        is_return = (extent_m > MIN_RANGE_M) & (extent_m < MAX_RANGE_M)
        if not is_return.any():
            raise ValueError("holds no finite point")
        if time_field and time_field.lower() not in names:
            raise ValueError(f"has no field {time_field}, only {', '.join(names)}")
        field = time_field.lower() if time_field else next((name for name in TIME_FIELDS if name in names), None)
        xyz_m = xyz_m.compress(is_return, axis=0)
        offset_s = _offsets_s(table[field][is_return].astype(float), stamp_ns) if field else np.zeros(len(xyz_m))
        strength = next((table[name] for name in INTENSITY_FIELDS if name in names), np.zeros(len(table)))
        intensity = unit_intensity(strength[is_return])
        is_timely = np.abs(offset_s) <= 3 * MAX_SWEEP_S
    if is_timely.mean() < 0.5:
        if not may_be_untimed:
            raise ValueError(f"its field {field} holds no times of one sweep; set its time_field, or deskew to false")
        return Points(xyz_m, np.zeros(len(xyz_m), np.float32), intensity)
    return Points(xyz_m.compress(is_timely, axis=0), offset_s[is_timely].astype(np.float32), intensity[is_timely])
