"""The deterministic array program that every density, function and chart is written in.

A primitive knows its shape, how NumPy and JAX evaluate it, how it runs over a batch and its
derivative. Everything else is an expression over the primitives.
"""

from flatppl.program import identities as identities
from flatppl.program.batching import *  # noqa: F403
from flatppl.program.elementwise import *  # noqa: F403
from flatppl.program.incomplete import *  # noqa: F403
from flatppl.program.linear import *  # noqa: F403
from flatppl.program.matrices import *  # noqa: F403
from flatppl.program.modified_bessel import *  # noqa: F403
from flatppl.program.node import *  # noqa: F403
from flatppl.program.ranges import *  # noqa: F403
from flatppl.program.reductions import *  # noqa: F403
from flatppl.program.routines import *  # noqa: F403
from flatppl.program.shaping import *  # noqa: F403
from flatppl.program.special_functions import *  # noqa: F403
