"""Metric geometry from posed video, for the frames that have no LiDAR."""

from .results import Landmarks, Survey, SurveyedFrame
from .surveying import survey, unswept_runs

__all__ = ["Landmarks", "Survey", "SurveyedFrame", "survey", "unswept_runs"]
