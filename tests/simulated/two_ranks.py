"""A script for torchrun. The second rank's device has little memory."""

import torch
from torch import distributed

import packing
from tests.simulated.test_capacity import new_model, steps_of, train


class Averaged(torch.nn.parallel.DistributedDataParallel):
    """DDP's reducer cannot hold the simulated device's tensors, so this one only calls its module."""

    def __init__(self, module):
        torch.nn.Module.__init__(self)
        self.module, self.require_backward_grad_sync = module, True
        self.get_input_embeddings = module.get_input_embeddings

    def forward(self, *args, **kwargs):
        return self.module(*args, **kwargs)


if __name__ == "__main__":
    distributed.init_process_group("cpu:gloo,sim:gloo")
    if distributed.get_rank() == 1:
        torch.sim.limit = 100 << 20
    model = new_model()
    train(Averaged(model), steps_of(model, 2))
    capacities = [None, None]
    distributed.all_gather_object(capacities, packing.explain(model).capacity)
    assert 512 < capacities[0] == capacities[1] < 8192, capacities
    distributed.destroy_process_group()
