"""Run by torchrun: transformers' detectors under Accelerate and DDP, with and without tridet."""

import copy
import warnings

import accelerate
import torch
from torch.nn.parallel import DistributedDataParallel

import tridet
from tests.patch.test_transformers import assert_same_step, batch_of, randomised

warnings.filterwarnings("error", "tridet")
state = accelerate.PartialState(cpu=True)
for family in ("detr", "deformable_detr", "rf_detr"):
    stock = randomised(family)
    models = [DistributedDataParallel(model, find_unused_parameters=True) for model in (stock, copy.deepcopy(stock))]
    tridet.accelerate(models[1])
    torch.manual_seed(state.process_index)
    assert_same_step(*models, batch_of(*[(5, 4), (0, 0)][state.process_index]))
    print(family, "agrees", flush=True)
state.destroy_process_group()
