"""The masks and keypoints of detected objects."""
