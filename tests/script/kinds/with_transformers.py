import torch
from transformers import HfArgumentParser, Trainer, TrainingArguments


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def forward(self, labels):
        return {"loss": (self.weight - labels).square().mean()}


(args,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
data = [{"labels": 1.0}] * 4
trainer = Trainer(Model(), args, train_dataset=data, eval_dataset=data)
trainer.train()
trainer.save_model()
