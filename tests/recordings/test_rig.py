"""Finding topics, poses and clocks, and the vehicle file."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from splatlabel.models.geometry import pose_from
from splatlabel.pipelines.stages.ingest import captures
from splatlabel.storage.digest import digest
from splatlabel.storage.errors import BadInput
from splatlabel.storage.sources import SourceSettings, open_source
from tape import MS, Tape, header, parts_of, pose_times

POINTS, RAW = "/top/points", "/cam_front/image_raw"
OFFSET = pose_from(Rotation.from_euler("xyz", [180, 0, 90], degrees=True), np.array([1.0, 0.2, 0.3]))


def topics(log):
    return {capture.sensor: capture.path.split("#")[1].split("@")[0] for capture in captures(log)}


def times(log, keys_only=False):
    start = log.frames[0].timestamp_ns
    return [(frame.timestamp_ns - start) // MS for frame in log.frames if frame.is_key or not keys_only]


def assert_same_geometry(log, expected, atol=1e-6):
    for ours, theirs in zip(captures(log), captures(expected), strict=True):
        assert ours.timestamp_ns == theirs.timestamp_ns
        np.testing.assert_allclose(ours.world_from_ego, theirs.world_from_ego, atol=atol)
        np.testing.assert_allclose(ours.ego_from_sensor, theirs.ego_from_sensor, atol=atol)


def with_odometry(tape, drive, topic="/ins/odom", child="ins"):
    tape = Tape(tape.messages).transform(pose_times(drive)[0], "base_link", "ins", OFFSET)
    for time_ns in pose_times(drive):
        tape.odometry(topic, time_ns, child, drive.true_pose(time_ns) @ OFFSET)
    return tape


def delayed(tape, topic, delay_ns):
    def later(content):
        stamp = content["header"]["stamp"]
        return header(stamp["sec"] * 10**9 + stamp["nanosec"] + delay_ns, content["header"]["frame_id"])

    return tape.changed(topic, header=later)


def test_sensors_are_told_from_what_a_stack_makes_of_them(tape, drive, played):
    busy = Tape(tape.messages).transform(pose_times(drive)[0], "base_link", "front_sensor", OFFSET)
    for to in ("/cam_front/image_mono", "/cam_front/image_rect", "/cam_front/lanes", "/yolo/overlay"):
        busy = busy.changed(RAW, to, keep=True)
    busy = busy.changed(RAW, "/tof/image_raw", keep=True, encoding="32FC1", frame="tof")
    busy = busy.changed(RAW, "/top/range_image", keep=True, frame="lidar_top")
    for to, frame in {
        "/top/points_filtered": "lidar_top",
        "/slam/registered": "odom",
        "/concatenated/points": "base_link",
        "/radar/front": "front_sensor",
        "/bumper/points": "front_sensor",
    }.items():
        busy = busy.changed(POINTS, to, keep=True, frame=frame)
    log = played(busy)
    assert topics(log) == topics(played(tape)) | {"bumper_points": "/bumper/points"}
    assert topics(played(tape)) == {"top_points": POINTS, "cam_1": "/cam_1/image_raw", "cam_front": RAW}
    assert log.frames[0].sweeps[0].sensor == "top_points"
    vehicle = {"lidars": {"bumper/points": {"reference": True, "name": "low"}}, "ignore": ["/cam_1/*"]}
    assert list(topics(played(busy, vehicle))) == ["low", "top_points", "cam_front"]
    assert list(topics(played(busy, sampling={"cameras": ["cam_1"]}))) == ["top_points", "bumper_points", "cam_1"]


def test_an_ambiguity_names_its_choices_and_the_vehicle_file_settles_it(tape, drive, played):
    twins = tape.changed(RAW, "/cam_front/a", keep=True).changed(RAW, "/cam_front/b")
    again = tape.changed(RAW, "/rgb/image_raw", keep=True).changed("/cam_front/camera_info", "/rgb/camera_info", True)
    odometries = with_odometry(with_odometry(tape.without("/tf"), drive), drive, "/wheels")
    for unclear, choices, vehicle, chosen in (
        (twins, "/cam_front/a, /cam_front/b", {"cameras": {"/cam_front/b": None}}, "/cam_front/b"),
        (tape.changed(POINTS, "/top/p2", keep=True), "/top/p2, /top/points", {"lidars": {"/top/p2": {}}}, "/top/p2"),
        (again, "/cam_front/image_raw, /rgb/image_raw", {"ignore": "/cam_front/*"}, "/rgb/image_raw"),
        (odometries, r"/ins/odom \(of ins\), /wheels", {"poses": {"topic": "/wheels"}}, POINTS),
    ):
        with pytest.raises(BadInput, match=f"{choices}.*vehicle file"):
            played(unclear)
        found = topics(played(unclear, vehicle)).values()
        assert chosen in found and len(found) == 3


def test_poses_come_from_tf_or_odometry(tape, drive, played):
    expected, start_ns = played(tape), pose_times(drive)[0]
    assert_same_geometry(played(with_odometry(tape.without("/tf"), drive)), expected)
    placeholder, chain, old = with_odometry(tape.without("/tf"), drive), tape.without("/tf"), tape.without("/tf_static")
    chain.transform(start_ns, "base_footprint", "base_link", OFFSET)
    for time_ns in pose_times(drive):
        placeholder.transform(time_ns, "map", "base_link", np.eye(4), "/tf")
        jump = pose_from(Rotation.identity(), np.array([5.0 * (time_ns > start_ns + 400 * MS), 0, 0]))
        chain.transform(time_ns, "map", "odom", jump, "/tf")
        chain.transform(time_ns, "odom", "base_footprint", drive.true_pose(time_ns) @ np.linalg.inv(OFFSET), "/tf")
    old.messages += [["/tf", *message[1:]] for message in tape.messages if message[0] == "/tf_static"]
    for other in (placeholder, chain, old):
        assert_same_geometry(played(other), expected, atol=1e-4)
    in_map = played(chain, {"world_frame": "map"}).frames[-1].world_from_ego
    np.testing.assert_allclose((in_map - expected.frames[-1].world_from_ego)[:3, 3], [5, 0, 0], atol=1e-6)


def test_a_parked_vehicle_has_poses(tape, drive, played):
    parked = tape.without("/tf")
    for time_ns in pose_times(drive):
        parked.transform(time_ns, "odom", "base_link", np.eye(4), "/tf")
        parked.odometry("/wheels", time_ns, "base_link", OFFSET).odometry("/gnss", time_ns, "base_link", OFFSET)
    np.testing.assert_allclose([frame.world_from_ego for frame in played(parked).frames], [np.eye(4)] * 6, atol=1e-9)


def test_what_is_missing_is_named_and_can_be_supplied(tape, drive, played):
    with pytest.raises(BadInput, match=r"has no poses of base_link: record /tf .* or nav_msgs/Odometry"):
        played(tape.without("/tf"))
    with pytest.raises(BadInput, match="no transform ties lidar_top of /top/points to base_link"):
        played(tape.without("/tf_static"))
    bare, expected = with_odometry(tape, drive).without("/tf", "/tf_static"), played(tape)

    def mount(pose):
        position, turn = ({name: float(value) for name, value in part.items()} for part in parts_of(pose))
        return {"mount": {"translation_m": [*position.values()], "quaternion_wxyz": [turn[axis] for axis in "wxyz"]}}

    frame, paths = expected.frames[0], topics(expected)
    vehicle = {
        "ego_frame": "base_link",
        "poses": {"mount": {"translation_m": [1, 0.2, 0.3], "rpy_deg": [180, 0, 90]}},
        "lidars": {POINTS: mount(frame.sweeps[0].ego_from_sensor), "/spare": {"optional": True}},
        "cameras": {paths[image.sensor]: mount(image.ego_from_sensor) for image in frame.images},
    }
    assert_same_geometry(played(bare, vehicle), expected)


def test_no_frame_is_made_where_the_poses_have_ended(tape, drive, played):
    end_ns = drive.log.frames[3].timestamp_ns - 10 * MS
    log = played(Tape(message for message in tape.messages if message[0] != "/tf" or message[2] < end_ns))
    assert times(log) == [0, 100, 200, 300, 400]
    np.testing.assert_allclose(log.frames[-1].world_from_ego, drive.true_pose(log.frames[-1].timestamp_ns), atol=0.1)


def test_clocks(tape, played):
    expected, on_tai = played(tape), delayed(tape, POINTS, 37_000 * MS)
    with pytest.raises(BadInput, match=r"/top/points: its times do not fit .*\(-37.000 by the times of arrival"):
        played(on_tai)
    assert_same_geometry(played(on_tai, {"lidars": {POINTS: {"clock_offset_s": -37}}}), expected)
    late = played(delayed(tape, RAW, 300 * MS), {"cameras": {RAW: {"clock_offset_s": -0.3}}})
    assert_same_geometry(late, expected)
    unstamped = tape.changed(POINTS, header=header(0, "lidar_top"))
    for log in (played(on_tai, {"lidars": {POINTS: {"clock": "arrival"}}}), played(unstamped)):
        assert log.frames[0].timestamp_ns == expected.frames[0].timestamp_ns + 5 * MS
        assert log.sensors.points(log.frames[0].sweeps[0]).offset_s.max() == 0


def test_keyframes_come_at_the_configured_rate(tape, played):
    log = played(tape, keyframe_rate_hz=2.5)
    assert (times(log, keys_only=True), times(log)) == ([0, 400], [0, 200, 400])
    assert [len(frame.images) for frame in log.frames] == [2, 0, 2]
    log = played(tape, keyframe_rate_hz=2.5, sampling={"frame_rate_hz": 10, "image_rate_hz": 5})
    assert [(len(frame.sweeps), len(frame.images)) for frame in log.frames] == [(1, 2), (1, 0), (1, 2), (1, 0), (1, 2)]
    assert times(played(tape, keyframe_rate_hz=30)) == [0, 100, 200, 300, 400, 500]


def test_cameras_alone_make_a_log(tape, drive, played):
    log = played(tape.without(POINTS))
    assert [(len(frame.images), frame.sweeps) for frame in log.frames] == [(2, ())] * 6
    assert [f.timestamp_ns for f in log.frames] == [f.images[1].timestamp_ns for f in drive.log.frames]


def test_each_vehicle_has_its_own_file(tape, tmp_path):
    for key in ("source/car1/day/a.mcap", "source/car2/a.mcap", "source/car3/a.mcap"):
        tape.mcap(tmp_path / key)
    (tmp_path / "fleet").mkdir()
    for key, name in {"source/vehicle": "any", "source/car1/vehicle": "one", "fleet/car2": "two"}.items():
        (tmp_path / f"{key}.yaml").write_text(f"lidars: {{{POINTS}: {{name: {name}}}}}")

    def names(vehicle):
        source = open_source(tmp_path / "source", settings=SourceSettings(vehicle=vehicle and str(tmp_path / vehicle)))
        return [source.read(log_id).frames[0].sweeps[0].sensor for log_id in source.log_ids()]

    assert (names(None), names("fleet")) == (["one", "any", "any"], ["one", "two", "any"])
    assert names("fleet/car2.yaml") == ["two"] * 3
    with pytest.raises(BadInput, match="neither a file nor a folder"):
        names("absent.yaml")


VEHICLE = f"""lidars:
  {POINTS}:
    clock_offset_s: 0.01
    deskew: no
    mount:
      translation_m: [1.5, 0, 1.8]
      rpy_deg: [0, 0, 90]
"""


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("clock_offset_s", "clock_ofset", "clock_ofset is not a setting; the nearest is clock_offset_s"),
        ("lidars", "Lidar", "Lidar is not a setting; the nearest is lidars"),
        ("0.01", "0,01", "clock_offset_s: Input should be a valid number"),
        ("1.5, 0", "1,5, 0", "at most 3 items"),
        ("rpy_deg: [0, 0, 90]", "", "needs either rpy_deg or quaternion_wxyz"),
        ("/top/", "/tpo/", "names /tpo/points, but its topics of that kind are /top/points"),
        ("lidars:", "version: 2\nlidars:", "version"),
        ("lidars:", "lidars:\n  top/points: {}", "is set twice"),
    ],
)
def test_a_mistake_in_the_vehicle_file_is_named(old, new, cause, tape, read, tmp_path):
    (tmp_path / "vehicle.yaml").write_text(VEHICLE.replace(old, new))
    with pytest.raises(BadInput, match=cause):
        read(tape.mcap(tmp_path / "a.mcap"))


def test_a_vehicle_file_as_people_save_it(tape, read, tmp_path, mutations):
    path, digests = tape.without("/cam_1/image_raw", RAW).mcap(tmp_path / "a.mcap"), set()
    for data in (VEHICLE.encode(), VEHICLE.replace("\n", " \r\n\r\n").encode("utf-8-sig"), VEHICLE.encode("utf-16")):
        (tmp_path / "vehicle.yaml").write_bytes(data)
        digests.add(digest(read(path).frames))
    assert len(digests) == 1
    for data in mutations(VEHICLE.encode(), 40):
        (tmp_path / "vehicle.yaml").write_bytes(data)
        try:
            assert read(path).frames
        except BadInput as error:
            assert str(tmp_path) in str(error)
