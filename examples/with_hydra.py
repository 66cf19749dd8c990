"""The profiler's block inside a Hydra config, with Hydra's overrides.

python examples/with_hydra.py profile.static_param.start_step=5
"""

import hydra
import torch

from profiler import Profiler


@hydra.main(version_base=None, config_path=".", config_name="with_hydra")
def main(config):
    model = torch.nn.Linear(config.width, config.width)
    with Profiler(config) as prof:
        for _ in range(config.steps):
            model(torch.randn(32, config.width)).sum().backward()
            prof.step()


if __name__ == "__main__":
    main()
