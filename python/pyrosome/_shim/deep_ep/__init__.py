"""Pyrosome under DeepEP's name, for frameworks that import it themselves."""

from pyrosome.ep import *  # noqa: F403
from pyrosome.ep import __all__ as __all__

# The last DeepEP with both Buffer and ElasticBuffer.
__version__ = "2.1.0+pyrosome"
