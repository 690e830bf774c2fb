"""Installs kernels/ as fastgman.kernels, because the top-level name `kernels` belongs to another project."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["fastgman", "fastgman.*"]), "fastgman.kernels"],
    package_dir={"fastgman.kernels": "kernels"},
    package_data={
        "fastgman": ["py.typed"],
        "fastgman.data": ["digits.npz", "digits.txt"],
        "fastgman.evaluation": ["report.html.jinja"],
    },
)
