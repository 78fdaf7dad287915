"""Ships ops/ and recipes/ inside the package. The kernels compile on first use, not here."""

from setuptools import find_packages, setup

BUNDLED = {"lit_shift.ops": "ops", "lit_shift.recipes": "recipes"}

setup(
    packages=[*find_packages(include=["lit_shift", "lit_shift.*"]), *BUNDLED],
    py_modules=["lit_shift_launcher"],
    package_dir={"lit_shift": "lit_shift", **BUNDLED},
    package_data={
        "lit_shift": ["py.typed", "models/weights/*.safetensors"],
        "lit_shift.ops": [
            "**/*.h",
            "**/*.cpp",
            "**/*.cuh",
            "**/*.cu",
            "deploy/*.txt",
            "deploy/*.md",
        ],
        "lit_shift.recipes": ["**/*.yaml"],
    },
    include_package_data=False,
)
