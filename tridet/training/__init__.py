"""Training, checkpoints, and running a model over image files."""

from tridet.training.checkpoint import CheckpointError, load, save
from tridet.training.config import TrainConfig
from tridet.training.inference import Evaluation, detect, evaluate_model, run_model
from tridet.training.loop import Diverged
from tridet.training.optimizer import make_optimizer, set_learning_rate
from tridet.training.recipes import RECIPES, configure
from tridet.training.start import TrainResult, train
from tridet.training.step import InferenceStep, TrainStep

__all__ = [
    "RECIPES",
    "CheckpointError",
    "Diverged",
    "Evaluation",
    "InferenceStep",
    "TrainConfig",
    "TrainResult",
    "TrainStep",
    "configure",
    "detect",
    "evaluate_model",
    "load",
    "make_optimizer",
    "run_model",
    "save",
    "set_learning_rate",
    "train",
]
