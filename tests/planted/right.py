"""Installs the right form of every planted rule."""

from tests.planted.kit import install
from tests.planted.rules import PLANTED

for plant in PLANTED:
    install(plant, wrong=False)
