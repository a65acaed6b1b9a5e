"""Running a trained detector on images, and scoring it."""

from tridet.inference.detecting import detect
from tridet.inference.running import run_model
from tridet.inference.scoring import Evaluation, evaluate_model
from tridet.inference.step import InferenceStep

__all__ = ["Evaluation", "InferenceStep", "detect", "evaluate_model", "run_model"]
