"""Running a trained detector on images, and scoring it."""

from tridet.inference.running import InferenceStep, detect, run_model
from tridet.inference.scoring import Evaluation, evaluate_model

__all__ = ["Evaluation", "InferenceStep", "detect", "evaluate_model", "run_model"]
