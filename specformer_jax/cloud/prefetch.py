"""A step of a host's set-up: downloads the config's model, so that a failure can be retried."""

import sys

from specformer_jax.errors import SpecformerError
from specformer_jax.training.config import load_train_config


def main(config_file: str) -> None:
    try:
        load_train_config(config_file).model_files(weights=True)
    except SpecformerError as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main(sys.argv[1])
