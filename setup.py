"""setup.cfg holds the metadata. This ships the top-level configs/ as mmrewrite/configs/."""

from setuptools import find_namespace_packages, setup

setup(
    packages=[
        *find_namespace_packages(include=["mmrewrite*"], exclude=["*__pycache__"]),
        "mmrewrite.configs",
        "mmrewrite.configs._base_",
    ],
    package_dir={"mmrewrite": "mmrewrite", "mmrewrite.configs": "configs"},
)
