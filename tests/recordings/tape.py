"""Writes recordings as vehicles do, from messages that are given as plain dictionaries."""

from functools import cache

import cv2
import mcap.writer
import numpy as np
from rosbags import rosbag1, rosbag2
from rosbags.interfaces import Nodetype
from rosbags.typesys import Stores, get_types_from_msg, get_typestore
from scipy.spatial.transform import Rotation
from splatlabel.models.geometry import interpolate_poses, transform

MS = 10**6
TF, ODOMETRY, INFO = "tf2_msgs/msg/TFMessage", "nav_msgs/msg/Odometry", "sensor_msgs/msg/CameraInfo"
IMAGE, JPEG, CLOUD = "sensor_msgs/msg/Image", "sensor_msgs/msg/CompressedImage", "sensor_msgs/msg/PointCloud2"
LIVOX, PACKETS = "livox_ros_driver2/msg/CustomMsg", "velodyne_msgs/msg/VelodyneScan"
VIDEO = "ffmpeg_image_transport_msgs/msg/FFMPEGPacket"
OTHER_TYPES = {
    "livox_ros_driver2/msg/CustomPoint": "uint32 offset_time\nfloat32 x\nfloat32 y\nfloat32 z\nuint8 reflectivity\n"
    "uint8 tag\nuint8 line",
    LIVOX: "std_msgs/Header header\nuint64 timebase\nuint32 point_num\nuint8 lidar_id\nuint8[3] rsvd\n"
    "CustomPoint[] points",
    PACKETS: "std_msgs/Header header",
    VIDEO: "std_msgs/Header header",
}
FIELD_TYPES = {"u1": 2, "u2": 4, "u4": 6, "f4": 7, "f8": 8}
# The field, its type, units in a second, whether it counts from the epoch, and where in the sweep the stamp lies.
DRIVERS = {
    "velodyne": ("time", "f4", 1, False, 1.0),
    "ouster": ("t", "u4", 1e9, False, 0.0),
    "hesai": ("timestamp", "f8", 1, True, 0.0),
    "robosense": ("timestamp", "f8", 1, True, 1.0),
    "livox": ("timestamp", "f8", 1e9, True, 0.0),
    "autoware": ("time_stamp", "u4", 1e9, False, 0.0),
    "microseconds": ("offset_time", "u4", 1e6, False, 0.0),
}


@cache
def types(is_ros1):
    store = get_typestore(Stores.ROS1_NOETIC if is_ros1 else Stores.ROS2_HUMBLE)
    for name, text in (OTHER_TYPES | ({TF: "geometry_msgs/TransformStamped[] transforms"} if is_ros1 else {})).items():
        store.register(get_types_from_msg(text, name))
    return store


def build(store, name, given):
    """Fields that are not given are zero or empty."""

    def value(kind, detail, own):
        if kind == Nodetype.NAME:
            return build(store, detail, own or {})
        if kind == Nodetype.BASE:
            return own if own is not None else "" if detail[0] == "string" else 0
        if detail[0][0] == Nodetype.NAME:
            return [build(store, detail[0][1], each) for each in own or []]
        return np.asarray(np.zeros(detail[1]) if own is None else own, detail[0][1][0]).ravel()

    return store.types[name](**{f: value(*kind, given.get(f.lower())) for f, kind in store.fielddefs[name][1]})


def serialized(name, given, is_ros1=False):
    if isinstance(given, bytes):
        return given
    store = types(is_ros1)
    return bytes((store.serialize_ros1 if is_ros1 else store.serialize_cdr)(build(store, name, given), name))


def header(time_ns, frame):
    return {"stamp": {"sec": time_ns // 10**9, "nanosec": time_ns % 10**9}, "frame_id": frame}


def parts_of(pose):
    quaternion = Rotation.from_matrix(pose[:3, :3]).as_quat()
    return dict(zip("xyz", pose[:3, 3], strict=True)), dict(zip("xyzw", quaternion, strict=True))


def image_message(pixels, encoding, padding=0):
    rows = np.pad(np.frombuffer(pixels.tobytes(), np.uint8).reshape(len(pixels), -1), ((0, 0), (0, padding)))
    size = {"height": len(pixels), "width": pixels.shape[1], "step": rows.shape[1]}
    return size | {"encoding": encoding, "data": rows, "is_bigendian": int(pixels.dtype.byteorder == ">")}


def cloud_message(columns, rows=1, padding=0, order="<"):
    table = np.rec.fromarrays([column.astype(column.dtype.newbyteorder(order)) for column in columns.values()])
    fields = [
        {"name": name, "offset": offset, "datatype": FIELD_TYPES[kind.str[1:]], "count": 1}
        for name, (kind, offset) in zip(columns, table.dtype.fields.values(), strict=True)
    ]
    data = np.pad(np.frombuffer(table.tobytes(), np.uint8).reshape(rows, -1), ((0, 0), (0, padding)))
    size = {"height": rows, "width": len(table) // rows, "point_step": table.itemsize, "row_step": data.shape[1]}
    return size | {"fields": fields, "data": data, "is_bigendian": order == ">"}


class Tape:
    """Messages, each as [topic, type, arrival, content]."""

    def __init__(self, messages=()):
        self.messages = [list(message) for message in messages]

    def add(self, topic, kind, time_ns, frame, content):
        self.messages.append([topic, kind, time_ns + 5 * MS, content | {"header": header(time_ns, frame)}])
        return self

    def transform(self, time_ns, parent, child, pose, topic="/tf_static"):
        stamped = {"header": header(time_ns, parent), "child_frame_id": child}
        stamped["transform"] = dict(zip(("translation", "rotation"), parts_of(pose), strict=True))
        return self.add(topic, TF, time_ns, "", {"transforms": [stamped]})

    def odometry(self, topic, time_ns, child, pose):
        pose = {"pose": dict(zip(("position", "orientation"), parts_of(pose), strict=True))}
        return self.add(topic, ODOMETRY, time_ns, "odom", {"child_frame_id": child, "pose": pose})

    def without(self, *topics):
        return Tape(message for message in self.messages if message[0] not in topics)

    def changed(self, topic, to=None, keep=False, **changes):
        """A change is a value, or a function of the message. `to` is another topic for the changed messages."""
        tape = Tape(self.messages) if keep else self.without(topic)
        for _, kind, arrival_ns, content in (message for message in self.messages if message[0] == topic):
            new = {name: change(content) if callable(change) else change for name, change in changes.items()}
            if "frame" in new:
                new["header"] = content["header"] | {"frame_id": new["frame"]}
            tape.messages.append([to or topic, kind, arrival_ns, content | new])
        return tape

    def split(self, count):
        ordered = sorted(self.messages, key=lambda message: message[2])
        return [Tape(ordered[len(ordered) * i // count : len(ordered) * (i + 1) // count]) for i in range(count)]

    def _write(self, connect, write, is_ros1):
        connections = {}
        for topic, kind, arrival_ns, content in sorted(self.messages, key=lambda message: message[2]):
            if topic not in connections:
                connections[topic] = connect(topic, kind)
            write(connections[topic], arrival_ns, serialized(kind, content, is_ros1))

    def _bag(self, writer, is_ros1):
        with writer:
            self._write(lambda *names: writer.add_connection(*names, typestore=types(is_ros1)), writer.write, is_ros1)

    def ros1(self, path, compression=None):
        path.parent.mkdir(parents=True, exist_ok=True)
        writer = rosbag1.Writer(path)
        if compression:
            writer.set_compression(writer.CompressionFormat[compression])
        self._bag(writer, True)
        return path

    def ros2(self, path, storage="SQLITE3", compression=None):
        writer = rosbag2.Writer(path, version=8, storage_plugin=rosbag2.StoragePlugin[storage])
        if compression:
            writer.set_compression(rosbag2.CompressionMode[compression], rosbag2.CompressionFormat.ZSTD)
        self._bag(writer, False)
        return path

    def mcap(self, path, is_ros1=False, **options):
        """With a JSON channel beside the ROS ones, as many recorders add."""
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            writer = mcap.writer.Writer(file, **options)
            writer.start("ros1" if is_ros1 else "ros2")
            notes = writer.register_channel("/notes", "json", writer.register_schema("Note", "jsonschema", b"{}"))
            writer.add_message(notes, 0, b"{}", 0)

            def connect(topic, kind):
                name, language = (kind.replace("/msg", ""), "ros1msg") if is_ros1 else (kind, "ros2msg")
                schema = writer.register_schema(name, language, b"")
                return writer.register_channel(topic, "ros1" if is_ros1 else "cdr", schema)

            self._write(connect, lambda channel, time, data: writer.add_message(channel, time, data, time), is_ros1)
            writer.finish()
        return path


def pose_times(drive):
    return range(drive.log.frames[0].timestamp_ns - 200 * MS, drive.log.frames[-1].timestamp_ns + 200 * MS, 20 * MS)


def skewed(drive, time_ns, mount, xyz_m, stamp_at):
    """The points as a LiDAR that turns in 0.1 s measures them from the moving vehicle, and when after the stamp."""
    offset_s = (0.5 - np.arctan2(xyz_m[:, 1], xyz_m[:, 0], dtype=float) / (2 * np.pi) - stamp_at) * 0.1
    knots = time_ns + np.arange(-100, 101, 10) * MS
    poses = np.stack([drive.true_pose(int(knot)) @ mount for knot in knots])
    then = interpolate_poses(knots, poses, time_ns + (offset_s * 1e9).astype(np.int64))
    return transform(np.linalg.inv(then) @ poses[10], xyz_m).astype(np.float32), offset_s


def add_sweep(tape, drive, topic, frame, time_ns, mount, xyz_m, driver="ouster"):
    field, kind, units, is_absolute, stamp_at = DRIVERS[driver]
    measured_m, offset_s = skewed(drive, time_ns, mount, xyz_m, stamp_at)
    columns = dict(zip("xyz", measured_m.T, strict=True)) | {"ring": np.zeros(len(xyz_m), "u2")}
    columns[field] = ((offset_s + is_absolute * time_ns * 1e-9) * units).astype(kind)
    tape.add(topic, CLOUD, time_ns, frame, cloud_message(columns))


def camera_info(image):
    projection = np.c_[image.intrinsics, np.zeros(3)]
    matrices = {"k": image.intrinsics, "r": np.eye(3), "p": projection, "d": np.zeros(5)}
    return matrices | {"width": image.width, "height": image.height, "distortion_model": "plumb_bob"}


def record(drive, driver="ouster", every=1, compressed=False):
    """A simulated drive with its true poses on /tf, and `every` nth point of each sweep."""
    tape, first = Tape(), drive.log.frames[0]
    for time_ns in pose_times(drive):
        tape.transform(time_ns, "odom", "base_link", drive.true_pose(time_ns), "/tf")
    for capture in (*first.sweeps, *first.images):
        tape.transform(pose_times(drive)[0], "base_link", capture.sensor.lower(), capture.ego_from_sensor)
    for frame in drive.log.frames:
        (sweep,) = frame.sweeps
        xyz_m = drive.points(sweep).xyz_m[::every]
        add_sweep(tape, drive, "/top/points", "lidar_top", sweep.timestamp_ns, sweep.ego_from_sensor, xyz_m, driver)
        for image in frame.images:
            name, pixels = image.sensor.lower(), drive.pixels(image)
            if compressed:
                content = {"format": "rgb8; jpeg compressed bgr8", "data": cv2.imencode(".jpg", pixels[..., ::-1])[1]}
                tape.add(f"/{name}/image_raw/compressed", JPEG, image.timestamp_ns, name, content)
            else:
                tape.add(f"/{name}/image_raw", IMAGE, image.timestamp_ns, name, image_message(pixels, "rgb8"))
            tape.add(f"/{name}/camera_info", INFO, image.timestamp_ns, name, camera_info(image))
    return tape
