"""Settings: defaults, then YAML files, then `key=value`, validated once."""

from foamidl.config.loading import load_config
from foamidl.config.schema import Config

__all__ = ["Config", "load_config"]
