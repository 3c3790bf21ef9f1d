"""From a request to a prediction; the calibration file; and the rules of thumb."""

from profiler.estimate.calibration_file import load_calibration
from profiler.estimate.prediction import predict, read_request

__all__ = ["load_calibration", "predict", "read_request"]
