"""Installs the wrong form of every planted rule."""

from tests.planted import PLANTED
from tests.planted.kit import install

for plant in PLANTED:
    install(plant, wrong=True)
