"""LightningCLI: name the callback in the YAML file. It needs `pip install "jsonargparse[signatures]"`.

python lightning_cli.py fit --config lightning_cli.yaml
"""

from lightning.pytorch.cli import LightningCLI
from lightning_trainer import NextToken

if __name__ == "__main__":
    LightningCLI(NextToken)
