"""What the tests share: tiny models, oracles, stand-ins for hardware, and fixtures."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
