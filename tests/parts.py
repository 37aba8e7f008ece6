"""Optimizers, schedulers and losses that keep state where torch's own do not."""

import torch
from torch import nn
from torch.optim import lr_scheduler


class Nested(torch.optim.SGD):
    """Its state_dict has a layout of its own."""

    def state_dict(self):
        return {"version": 2, "all": super().state_dict()}

    def load_state_dict(self, state):
        super().load_state_dict(state["all"])


class Lookahead(torch.optim.Optimizer):
    """Shares its groups with an inner optimizer, whose state its own state_dict leaves out."""

    def __init__(self, parameters, lr, pull=0.5):
        self.inner = torch.optim.Adam(parameters, lr)
        super().__init__(self.inner.param_groups, self.inner.defaults)
        self.param_groups = self.inner.param_groups
        self.pull, self.count = pull, 0
        self.slow = {p: p.detach().clone() for group in self.param_groups for p in group["params"]}

    def step(self, closure=None):
        loss = self.inner.step(closure)
        self.count += 1
        for parameter, slow in self.slow.items() if self.count % 3 == 0 else ():
            parameter.data.copy_(slow.lerp_(parameter.data, self.pull))
        return loss


class WarmUpThen:
    """Holds another scheduler, as many warm-up packages do."""

    def __init__(self, optimizer, steps=2):
        self.optimizer, self.steps, self.done = optimizer, steps, 0
        self.after = lr_scheduler.CosineAnnealingLR(optimizer, 9)

    def step(self):
        self.done += 1
        if self.done > self.steps:
            self.after.step()

    def state_dict(self):
        return {key: value for key, value in vars(self).items() if key != "optimizer"}

    def load_state_dict(self, state):
        vars(self).update(state)


class Temperature(nn.Module):
    def __init__(self):
        super().__init__()
        self.log = nn.Parameter(torch.tensor(0.1))

    def forward(self, scores, target):
        return nn.functional.cross_entropy(scores / self.log.exp(), target)


class Annealed(nn.Module):
    """Its buffer and its count change in training, and its `gain` is a hyperparameter."""

    def __init__(self, gain=1.0):
        super().__init__()
        self.register_buffer("gain", torch.tensor(gain))
        self.register_buffer("heat", torch.tensor(2.0))
        self.calls = 0

    def forward(self, scores, target):
        if torch.is_grad_enabled():
            self.calls += 1
            self.heat = 1 + self.heat / (1 + self.calls)
        return nn.functional.cross_entropy(scores * self.gain / self.heat, target)


class Remembering(nn.Linear):
    """One buffer grows with each step, and another begins as None."""

    def __init__(self, inputs=4, outputs=3):
        super().__init__(inputs, outputs)
        self.register_buffer("biases", torch.zeros(1, outputs))
        self.register_buffer("last", None)

    def forward(self, inputs):
        if self.training:
            self.biases = torch.cat([self.biases, self.bias.detach()[None]])
            self.last = self.bias.detach().clone()
        return super().forward(inputs) - self.biases.mean(0) / 2
