import logging

import hydra
import torch

log = logging.getLogger(__name__)


@hydra.main(version_base=None, config_path="conf", config_name="config")
def main(cfg):
    weight = torch.zeros((), requires_grad=True)
    optimizer = torch.optim.SGD([weight], cfg.optimizer.lr)
    for _ in range(cfg.epochs):
        optimizer.zero_grad()
        (weight - 1).square().backward()
        optimizer.step()
        log.info("loss=%g", (weight.item() - 1) ** 2)


if __name__ == "__main__":
    main()
