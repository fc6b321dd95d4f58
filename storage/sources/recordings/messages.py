"""Decodes the standard messages. The definitions inside a recording are not used: rosbags would compile them."""

import struct
from functools import cache
from typing import Any

from rosbags.typesys import Stores, get_types_from_msg, get_typestore
from rosbags.typesys.store import Typestore

from ..captures import MAX_CAPTURE_BYTES
from .containers import Topic

RAW_IMAGE, COMPRESSED_IMAGE, CAMERA_INFO = "sensor_msgs/Image", "sensor_msgs/CompressedImage", "sensor_msgs/CameraInfo"
IMAGES = (RAW_IMAGE, COMPRESSED_IMAGE)
LIVOX = ("livox_ros_driver/CustomMsg", "livox_ros_driver2/CustomMsg", "livox_interfaces/CustomMsg")
CLOUDS = ("sensor_msgs/PointCloud2", *LIVOX)
TRANSFORMS = ("tf2_msgs/TFMessage", "tf/tfMessage")
ODOMETRY = "nav_msgs/Odometry"
POSES = (ODOMETRY, "geometry_msgs/PoseStamped", "geometry_msgs/PoseWithCovarianceStamped")
KNOWN = frozenset((*IMAGES, CAMERA_INFO, *CLOUDS, *TRANSFORMS, *POSES))


def is_known(topic: Topic) -> bool:
    return topic.type in KNOWN and topic.encoding in ("ros1", "cdr")


@cache
def _types(encoding: str) -> Typestore:
    if encoding == "cdr":
        return get_typestore(Stores.ROS2_HUMBLE)
    types = get_typestore(Stores.ROS1_NOETIC)
    types.register(get_types_from_msg("geometry_msgs/TransformStamped[] transforms", "tf2_msgs/msg/TFMessage"))
    return types


def decode(topic: Topic, data: bytes) -> Any:
    if len(data) > MAX_CAPTURE_BYTES:
        raise ValueError(f"{len(data):,} bytes is over the limit of {MAX_CAPTURE_BYTES:,}")
    types, name = _types(topic.encoding), (TRANSFORMS[0] if topic.type in TRANSFORMS else topic.type)
    deserialize = types.deserialize_cdr if topic.encoding == "cdr" else types.deserialize_ros1
    try:
        return deserialize(data, name.replace("/", "/msg/"))
    except Exception as error:  # rosbags' generated code raises all sorts
        raise ValueError(f"not a whole {topic.type} message") from error


def frame_name(name: str) -> str:
    """ROS 1 allows a leading slash, which means nothing."""
    return name.strip().strip("/")


def stamp_ns(header: Any) -> int:
    return int(header.stamp.sec) * 10**9 + int(header.stamp.nanosec)


def peek_header(topic: Topic, data: bytes) -> tuple[int, str, int]:
    """The stamp, the frame and where the header ends. It follows ROS 1's sequence number or CDR's byte order."""
    is_big_endian = topic.encoding == "cdr" and data[1:2] == b"\0"
    if len(data) >= 16:
        seconds, nanoseconds, length = struct.unpack_from(">iII" if is_big_endian else "<iII", data, 4)
        if length <= min(len(data) - 16, 1024):
            name = data[16 : 16 + length].rstrip(b"\0").decode(errors="replace")
            return seconds * 10**9 + nanoseconds, frame_name(name), 16 + length
    raise ValueError(f"not a whole {topic.type} message")
