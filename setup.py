"""Finds the packages. The repository's root is the package, which pyproject.toml cannot search."""

from setuptools import find_packages, setup

found = find_packages(exclude=["tests*", "benchmarks*", "scripts*", "examples*", "build*"])
setup(
    packages=["kfp_trainjob", *(f"kfp_trainjob.{name}" for name in found)],
    # setuptools leaves this file out of the package only if it knows it by a relative path.
    script_name="setup.py",
)
