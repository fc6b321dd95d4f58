"""The classes and attributes that the model knows, with nuScenes' detection names."""

import numpy as np

TAXONOMY_VERSION = "nuscenes-detection/1"

CLASSES = ("car", "truck", "bus", "pedestrian", "bicycle", "motorcycle")
CAR, TRUCK, BUS, PEDESTRIAN, BICYCLE, MOTORCYCLE = range(len(CLASSES))

# What 2D detectors and COCO files call our classes, in lower case.
SYNONYMS = {name: name for name in CLASSES} | {"person": "pedestrian", "motorbike": "motorcycle", "van": "car"}

ATTRIBUTES = (
    "vehicle.moving",
    "vehicle.stopped",
    "vehicle.parked",
    "pedestrian.moving",
    "pedestrian.standing",
    "pedestrian.sitting_lying_down",
    "cycle.with_rider",
    "cycle.without_rider",
)
MOVING, STOPPED, PARKED, WALKING, STANDING, SITTING, RIDDEN, RIDERLESS = range(len(ATTRIBUTES))

# Classes of one family are mistaken for each other, so a track may collect detections of any of them.
VEHICLE, PERSON, CYCLE = range(3)
FAMILY = np.array([VEHICLE, VEHICLE, VEHICLE, PERSON, CYCLE, CYCLE])
ATTRIBUTE_FAMILY = np.array([VEHICLE] * 3 + [PERSON] * 3 + [CYCLE] * 2)

# Length, width and height of a label: mirrors, swinging limbs and a few centimetres of margin are inside it.
TYPICAL_SIZE_M = np.array(
    [[4.55, 1.9, 1.65], [6.5, 2.4, 2.7], [11.5, 2.9, 3.4], [0.72, 0.66, 1.75], [1.75, 0.62, 1.3], [2.1, 0.8, 1.45]]
)
# Standard deviation of the logarithm of each.
SIZE_SPREAD = np.array(
    [[0.09, 0.06, 0.13], [0.3, 0.14, 0.25], [0.2, 0.07, 0.1], [0.2, 0.18, 0.1], [0.12, 0.2, 0.25], [0.14, 0.2, 0.17]]
)

# Boxes are made out to this distance from the ego vehicle.
LABEL_RANGE_M = 60.0
