"""The version, apart from `__init__.py` so that any module may import it."""

__version__ = "0.1.0"
