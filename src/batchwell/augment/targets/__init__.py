"""Masks, boxes and keypoints. They follow the operations that steps plan for their image."""
